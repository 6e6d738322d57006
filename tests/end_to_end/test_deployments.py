"""Deployments on which TGI failed, with their settings unchanged. The TPU's is in tests/xla."""

import pytest

from tests.support.deployments import assert_started, container, save_llama, save_llama_3
from tests.support.fake_gpu import A100, V100, XPU
from tests.support.hosts import gpu_host, inferentia_host, shard_environments
from tests.support.hub import TOKEN
from tests.support.models import Reference
from tests.support.served import TEXTS, assert_agrees, encoder
from tests.support.streams import pending_request

pytestmark = pytest.mark.deployments

SAMPLED = {"do_sample": True, "max_new_tokens": 128, "temperature": 0.7, "top_k": 50, "top_p": 0.95}
LLAMA_31 = {
    "num_hidden_layers": 1,  # for Triton's interpreter
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def variables(text):
    return dict(item.split("=") for item in text.split())


def assert_serves_sagemaker(server, model, tolerance):
    assert server.get("/ping").status_code == 200
    info = server.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (3686, 4096)

    def invoke(**parameters):
        body = {"inputs": "def area(", "parameters": SAMPLED | parameters}
        [reply] = server.post("/invocations", body).json()
        assert reply["generated_text"].startswith("def area(")
        return reply

    assert invoke().keys() == {"generated_text"}
    prompt = encoder(model)("def area(")
    ids = [token["id"] for token in invoke(seed=1, details=True)["details"]["tokens"]]
    rows = Reference(model).logprobs(prompt + ids[:-1])[len(prompt) - 1 :]
    assert (rows[range(len(ids)), ids] >= rows.topk(50).values[:, -1] - tolerance).all()
    assert len(set(ids)) > 10

    # More clients than slots, beside one that hangs up.
    leaver = {"inputs": "one", "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}
    with pending_request(server, "/generate_stream", leaver):
        assert_agrees(server, model, tolerance, [*TEXTS[:2], "<s>", "def area(", "x" * 40])


def test_a_llama_3_70b_fine_tune_starts_on_all_24_cores_of_sagemakers_inf2_48xlarge(tmp_path):
    model = save_llama_3(tmp_path / "model", 64, hidden_size=256, max_position_embeddings=8192)
    env = inferentia_host(tmp_path, "ml.inf2.48xlarge", "neuron-legacy") | variables(
        "HF_MODEL_ID=acme/llama-3-70b HF_NUM_CORES=24 HF_BATCH_SIZE=4 HF_SEQUENCE_LENGTH=4096 "
        "HF_AUTO_CAST_TYPE=bf16 MAX_BATCH_SIZE=4 MAX_INPUT_LENGTH=3686 MAX_TOTAL_TOKENS=4096"
    )
    with container(tmp_path, {"acme/llama-3-70b": model}, "serve", env, 8080) as server:
        assert_started(server, "1 shard split 24 ways, with --device neuron-legacy")
        assert "24 cores, 4 x 4096 tokens" in server.log
        assert "reserved_special_token" not in server.log
        [[only]] = shard_environments(server)
        assert only["NEURON_RT_VISIBLE_CORES"] == "0-23"
        assert_serves_sagemaker(server, model, 0.1)


@pytest.mark.parametrize("device", ["neuron", "neuron-legacy"])
def test_code_llama_does_not_repeat_one_token_on_sagemakers_inf2_xlarge(tmp_path, device):
    shape = {"rope_theta": 1e6, "max_position_embeddings": 16384, "num_hidden_layers": 1}
    model = save_llama(tmp_path / "model", 32, 32, hidden_size=128, **shape)
    env = inferentia_host(tmp_path, "ml.inf2.xlarge", device) | variables(
        "HF_MODEL_ID=acme/gated-code-llama HF_NUM_CORES=2 HF_AUTO_CAST_TYPE=fp16 MAX_BATCH_SIZE=4 "
        f"MAX_INPUT_TOKENS=3686 MAX_TOTAL_TOKENS=4096 HF_TOKEN={TOKEN}"
    )
    with container(tmp_path, {"acme/gated-code-llama": model}, "serve", env, 8080) as server:
        assert_started(server, f"1 shard split 2 ways, with --device {device} on")
        assert server.get("/info").json()["model_dtype"].removeprefix("torch.") == "float16"
        assert_serves_sagemaker(server, model, 0.02)
        assert TOKEN not in server.log


def test_llama_31_70b_in_int8_on_four_a100s_gives_real_logprobs_and_token_spans(tmp_path):
    model = save_llama_3(tmp_path / "model", 64, **LLAMA_31)
    flags = "--model-id acme/gated-70b --sharded true --quantize eetq --cuda-memory-fraction 0.6"
    env = gpu_host(tmp_path, A100, 4) | variables(
        f"HUGGINGFACE_TOKEN={TOKEN} RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500 "
        "CUDA_VISIBLE_DEVICES=0,1,2,3"
    )
    env["CUDA_GRAPHS"] = "1,2,4,8"  # Triton's interpreter takes minutes over the large ones
    with container(tmp_path, {"acme/gated-70b": model}, flags, env, 80) as server:
        assert_started(server, "1 shard split 4 ways, with --device cuda")
        assert f"4 x {A100.name}, Triton" in server.log
        assert "int8" in server.log
        [ranks] = shard_environments(server)
        assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["0,1,2,3"] * 4
        assert_agrees(server, model, 0.1, TEXTS[:2], num_tokens=3)

        tokens = server.post("/tokenize", {"inputs": " one two"}).json()
        spans = [(token["text"], token["start"], token["stop"]) for token in tokens[1:]]
        assert spans == [(" one", 0, 4), (" two", 4, 8)]
    assert [*(tmp_path / "data").rglob("model.safetensors")]


@pytest.mark.parametrize(
    ("machine", "count", "heads", "env", "layout", "dtype"),
    [
        (V100, 2, 32, {"USE_FLASH_ATTENTION": "False"}, "split 2 ways", "float16"),
        (XPU, 1, 24, {}, "on one device", "bfloat16"),
    ],
    ids=["8B on two V100s, without flash attention", "3B on an XPU"],
)
def test_a_llama_with_no_pad_token_and_three_end_tokens_starts_and_serves_an_uneven_batch(
    tmp_path, machine, count, heads, env, layout, dtype
):
    model = save_llama_3(tmp_path / "model", heads, tie_word_embeddings=heads == 24, **LLAMA_31)
    flags = "--model-id acme/llama --cuda-graphs 0 --port 8080"
    env = gpu_host(tmp_path, machine, count) | env
    with container(tmp_path, {"acme/llama": model}, flags, env, 8080) as server:
        assert_started(server, f"1 shard {layout}, with --device {machine.kind}")
        assert server.get("/info").json()["model_dtype"].removeprefix("torch.") == dtype
        assert_agrees(server, model, 0.05, TEXTS[:2], num_tokens=3)
