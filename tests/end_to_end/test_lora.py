"""--lora-adapters in real processes: over gRPC, over HTTP, and across the loss of a shard."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import transformers

from shardline_proto import shard_pb2 as pb
from tests.support import tokenizers
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.far_shard import ONE_THREAD
from tests.support.models import save_tiny
from tests.support.processes import Http, Process, Shard
from tests.support.traffic import wait_for_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = "hello world"
PROMPT = tokenizers.byte_level().encode(TEXT).ids


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A shard's arguments, and the references."""
    folder = tmp_path_factory.mktemp("lora")
    base = save_tiny(folder / "base", max_position_embeddings=4096)
    chat = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}
    items, references = save_adapters(base, folder, sql=ATTENTION, chat=chat)
    return (base, "--lora-adapters", ",".join(items)), references


@pytest.mark.parametrize("num_ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_direct_client_chooses_an_adapter_by_name(served, num_ranks):
    arguments, references = served
    with Shard(*arguments, "--num-shard", num_ranks, env=ONE_THREAD) as shard:
        assert shard.ready().describe().model.adapters == ["sql", "chat"]
        calls = {
            name: shard.stub.Generate(
                pb.Request(text=TEXT, max_new_tokens=12, ignore_eos=True, adapter=name)
            )
            for name in references
        }
        for name, call in calls.items():
            ids, logprobs = zip(*((t.id, t.logprob) for o in call for t in o.tokens), strict=True)
            references[name].assert_greedy(PROMPT, ids, logprobs)

        with pytest.raises(grpc.RpcError, match="no adapter 'sequel'") as caught:
            list(shard.stub.Generate(pb.Request(text=TEXT, adapter="sequel")))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_check_lists_the_adapters_and_refuses_them_for_static_shapes(served):
    with Process("check", *served[0]) as process:
        assert process.wait_for_exit() == 0
        assert "sql: LoRA of rank 4 on q_proj, v_proj" in process.log
    with Process("check", *served[0], "--device", "tpu") as process:
        assert process.wait_for_exit() == 1
        assert "merge_and_unload" in process.log.splitlines()[-1]


@pytest.mark.slow
def test_http_clients_choose_an_adapter_and_keep_it_on_another_shard(served):
    arguments, references = served
    with (
        Shard(*arguments, env=ONE_THREAD) as doomed,
        Shard(*arguments, env=ONE_THREAD) as other,
        Http("router", "--shard", doomed.address, "--shard", other.address) as router,
    ):
        wait_for_shards(router, 2)
        listed = [model["id"] for model in router.get("/v1/models").json()["data"]]
        assert listed == [str(arguments[0]), "sql", "chat"]
        assert_generate_takes_adapter_id(router, references)
        assert_chat_takes_model(router, references, base_name=listed[0])
        assert_streams_resume(router, doomed)


def assert_generate_takes_adapter_id(router, references):
    for name, reference in references.items():
        reply = router.generate(TEXT, max_new_tokens=8, ignore_eos=True, adapter_id=name or None)
        tokens = reply["details"]["tokens"]
        reference.assert_greedy(PROMPT, [t["id"] for t in tokens], [t["logprob"] for t in tokens])
    refused = router.post("/generate", {"inputs": TEXT, "parameters": {"adapter_id": "sequel"}})
    assert (refused.status_code, "sequel" in refused.text) == (422, True)


def assert_chat_takes_model(router, references, base_name):
    def chat(model):
        messages = [{"role": "user", "content": TEXT}]
        options = {"temperature": 0, "max_tokens": 1, "logprobs": True}
        return router.post("/v1/chat/completions", {"model": model, "messages": messages} | options)

    prompt = chat_prompt([{"role": "user", "content": TEXT}])
    for name, reference in references.items():
        [first] = chat(name or base_name).json()["choices"][0]["logprobs"]["content"]
        expected = reference.logprobs(prompt)[-1].max().item()
        assert first["logprob"] == pytest.approx(expected, abs=2e-3)
    refused = chat("sequel")
    assert (refused.status_code // 100, "sequel" in refused.text) == (4, True)


def chat_prompt(messages):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.byte_level(),
        chat_template=tokenizers.TEMPLATE,
        bos_token="<s>",
        eos_token="</s>",
    )
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def assert_streams_resume(router, doomed):
    options = {"max_new_tokens": 600, "ignore_eos": True}
    bodies = [
        {"inputs": f"hello {n}", "parameters": options | {"adapter_id": name}}
        for n, name in enumerate(["sql", "sql", "chat", "chat"])
    ]
    replies = [router.post("/generate_stream", body, stream=True) for body in bodies]
    lines = [filter(None, reply.iter_lines()) for reply in replies]
    firsts = [next(own) for own in lines]
    assert doomed.describe().status.num_requests > 0
    doomed.popen.kill()
    streams = [
        [json.loads(line[6:])["token"] for line in (first, *own)]
        for first, own in zip(firsts, lines, strict=True)
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        again = pool.map(lambda body: router.generate(body["inputs"], **body["parameters"]), bodies)
        assert streams == [reply["details"]["tokens"] for reply in again]
