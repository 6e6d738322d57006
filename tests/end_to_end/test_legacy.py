"""Two Inferentia deployments through HTTP, on the stand-in for transformers-neuronx."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import legacy_device, tokenizers
from tests.support.models import Reference, save_tiny
from tests.support.processes import Http, failure_of
from tests.support.streams import pending_request

LLAMA_3 = {
    "hidden_size": 256,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
    "eos_token_id": [tokenizers.EOS, tokenizers.END],
}
CODE_LLAMA = {
    "hidden_size": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "rope_theta": 1e6,
}
LIMITS = {"MAX_BATCH_SIZE": "4", "MAX_INPUT_LENGTH": "3686", "MAX_TOTAL_TOKENS": "4096"}
PROMPTS = ["<s>", "def area(", "one two three", "x" * 150, "a", "The quick brown fox"]


def serve(model, *args, env=None):
    env = env or legacy_device.environment()
    arguments = "--model-id", model, "--device", "neuron-legacy", *args
    return Http("serve", *arguments, env=LIMITS | env, self_check=True)


@pytest.mark.parametrize(
    ("shape", "cores", "dtype", "tolerance"),
    [
        pytest.param(LLAMA_3, 24, "bfloat16", 0.1, id="70B's shape", marks=pytest.mark.slow),
        pytest.param(CODE_LLAMA, 2, "float16", 0.02, id="CodeLlama's shape"),
    ],
)
def test_more_clients_than_slots_get_transformers_answers(tmp_path, shape, cores, dtype, tolerance):
    model = save_tiny(
        tmp_path, dtype=getattr(torch, dtype), spread=0.1, max_position_embeddings=8192, **shape
    )
    with serve(model, "--num-shard", cores, "--dtype", dtype) as server:
        server.ready()
        assert "Compiling: 8 graphs" in server.log
        assert f"{cores} cores, 4 x 4096 tokens" in server.log
        assert "self-check: verified" in server.log

        def ask(index):
            options = {"do_sample": True, "seed": index} if index % 2 else {}
            scores = len(PROMPTS[index]) < 100
            return server.generate(
                PROMPTS[index], max_new_tokens=8, decoder_input_details=scores, **options
            )["details"]

        leaver = {"inputs": "one", "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            with pending_request(server, "/generate_stream", leaver):
                futures = [clients.submit(ask, index) for index in range(len(PROMPTS))]
                futures[0].result()
            replies = [future.result() for future in futures]

    reference, tokenizer = Reference(model), tokenizers.byte_level()
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = reply["prefill"][1:] + reply["tokens"]
        ids = tokenizer.encode(prompt).ids + [token["id"] for token in reply["tokens"]]
        expected = reference.logprobs(ids)[range(len(ids) - 1), ids[1:]][-len(tokens) :]
        assert len(tokens) == (len(ids) - 1 if len(prompt) < 100 else len(reply["tokens"]))
        assert [t["logprob"] for t in tokens] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.slow
def test_a_placeholder_ends_the_server_with_the_way_out(tmp_path):
    model = save_tiny(tmp_path / "model", max_position_embeddings=4096)
    (tmp_path / "transformers_neuronx.py").write_text("raise ImportError('not the real one')")
    path = f"{tmp_path}:{legacy_device.environment()['PYTHONPATH']}"
    with serve(model, env={"PYTHONPATH": path}) as server:
        assert "AWS's Neuron package index" in failure_of(server, {})
