"""generate.v2 and generate.v3 on real shards, called in the order that TGI's router calls them."""

import json
import math
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_proto.shard_pb2_grpc import ShardStub
from tests.shard.test_protocol import COUNT, Batch, endless, status_of
from tests.support import tokenizers
from tests.support.models import POISON, Reference
from tests.support.processes import Process, Shard, wait_until
from tests.support.tgi_router import IMAGE, TgiRouter
from tests.support.tools import grpcurl

TOKENIZER = tokenizers.byte_level()
SLOTS = 8  # of both shards


def num_requests(shard):
    return shard.stub.Describe(pb.DescribeRequest()).status.num_requests


@pytest.fixture(params=[2, 3], ids=["v2", "v3"])
def version(request):
    return request.param


@pytest.fixture
def router(scripted_shard, version):
    router = TgiRouter(scripted_shard.channel, version)
    yield router
    router.clear()
    wait_until(lambda: num_requests(scripted_shard) == 0)
    assert "Traceback" not in scripted_shard.log


@pytest.fixture(scope="module")
def tiny_shard(tiny_model, tmp_path_factory):
    """The random model. A router has started on it as soon as its socket existed, as in TGI."""
    path = tmp_path_factory.mktemp("uds") / "tgi"
    flags = ("--shard-uds-path", path, "--max-batch-size", SLOTS, "--batch-lease", 2)
    with Process("shard", "--model-id", tiny_model, *flags) as process:
        process.wait_for_log("Listening on")
        with grpc.insecure_channel(f"unix://{path}-0") as channel:
            grpc.channel_ready_future(channel).result(60)
            started = TgiRouter(channel, 3).start()
            yield SimpleNamespace(
                path=path, channel=channel, stub=ShardStub(channel), start=started
            )
        assert "Traceback" not in process.log


@pytest.fixture
def tiny_router(tiny_shard, version):
    yield (router := TgiRouter(tiny_shard.channel, version))
    router.clear()


def test_a_router_can_start_while_the_shard_loads(tiny_shard):
    found, info, warm = tiny_shard.start
    assert found.urls == [f"unix://{tiny_shard.path}-0"]
    assert (info.requires_padding, info.support_chunking, info.speculate) == (True, False, 0)
    assert (info.dtype, info.block_size) == ("float32", 1)
    assert (warm.max_input_tokens, warm.max_total_tokens) == (511, 512)
    assert warm.max_supported_total_tokens == SLOTS * 512


def test_warmup_echoes_limits_and_keeps_nothing_of_its_batch(router, scripted_shard):
    found, _, warm = router.start(max_input=100, max_total=200, max_prefill=400)
    assert found.urls == [scripted_shard.address]
    assert (warm.max_input_tokens, warm.max_total_tokens) == (100, 200)
    assert num_requests(scripted_shard) == 0
    assert status_of(lambda: router.decode(tgi.CachedBatch(id=0)))[0] == StatusCode.NOT_FOUND
    router.stub.Health(tgi.HealthRequest())


def test_the_input_limit_that_the_shard_chooses_fits_one_prefill(router):
    assert router.start(max_prefill=300)[2].max_input_tokens == 300


@pytest.mark.parametrize(
    ("limits", "remedy"),
    [
        ((512, 600, 512), "--max-input-tokens 511"),
        ((100, 513, 100), "--max-total-tokens 512"),
        ((10, 20, 90), f"--max-batch-size {SLOTS}"),
    ],
)
def test_warmup_refuses_limits_that_the_shard_cannot_meet(tiny_router, limits, remedy):
    code, message = status_of(lambda: tiny_router.start(*limits))
    assert code == StatusCode.FAILED_PRECONDITION
    assert remedy in message


def test_the_routers_loop_gives_transformers_tokens(tiny_router, tiny_shard, tiny_model):
    rng, words = random.Random(0), tokenizers.TEXT.split()
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 30))) for _ in range(24)]
    lengths = [rng.choice([1, 2, 9, 50]) for _ in texts]
    arrivals = [[] for _ in range(12)]
    for n, text in enumerate(texts):
        rng.choice(arrivals).append(tiny_router.request(n, text, lengths[n], ignore_eos=True))
    leaves_after = {n: rng.randint(1, 5) for n in range(0, len(texts), 3)}

    tiny_router.start(max_input=200, max_total=300, max_prefill=400)
    received = tiny_router.serve(arrivals, SLOTS, leaves_after)

    assert num_requests(tiny_shard) == 0
    reference = Reference(tiny_model)
    for n, text in enumerate(texts):
        assert len(received[n].ids) == min(lengths[n], leaves_after.get(n, math.inf))
        reference.assert_greedy(TOKENIZER.encode(text).ids, received[n].ids, received[n].logprobs)


def test_batches_join_under_the_first_id_and_are_cleared_by_it(router, scripted_shard):
    first = router.prefill(router.endless(1), batch_id=7).batch
    second = router.prefill(router.endless(2), batch_id=3).batch
    bystander = router.prefill(router.request(3, " one"), batch_id=4).batch
    reply = router.decode(first, second)
    assert (reply.batch.id, reply.batch.request_ids) == (7, [1, 2])
    assert reply.total_ns >= reply.forward_ns + reply.decode_ns + reply.concat_ns > 0
    assert status_of(lambda: router.decode(second))[0] == StatusCode.NOT_FOUND
    assert router.filter(7, 2, 99).batch.request_ids == [2]
    router.clear(3)
    assert router.decode(first).batch.request_ids == [2]
    router.clear(7)
    assert router.finish(bystander)[3].text == COUNT
    assert num_requests(scripted_shard) == 0


def test_filtering_out_every_request_ends_the_batch(router):
    batch = router.prefill(router.endless(1)).batch
    assert not router.filter(batch.id).HasField("batch")
    assert status_of(lambda: router.decode(batch))[0] == StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "reason", "last"),
    [
        (" one", {}, COUNT, "EOS_TOKEN", "</s>"),
        (" red", {}, " green blue", "EOS_TOKEN", "<|end|>"),
        (" red", {"max_new_tokens": 3}, " green blue", "EOS_TOKEN", "<|end|>"),
        (" red", {"max_new_tokens": 5, "ignore_eos": True}, " green bluexx", "LENGTH", "x"),
        (" one", {"max_new_tokens": 1}, " two", "LENGTH", " two"),
        (" one", {"stop": ["ee fo"]}, " two three fo", "STOP_SEQUENCE", " fo"),
        (" hello", {}, "😀 world", "EOS_TOKEN", "</s>"),
    ],
)
def test_a_request_ends_with_its_text_and_reason(router, prompt, fields, text, reason, last):
    received = router.run(router.request(0, prompt, **fields))[0]
    assert (received.text, received.generations[-1].tokens.texts) == (text, [last])
    assert tgi.FinishReason.Name(received.ending.finish_reason) == f"FINISH_REASON_{reason}"
    assert not received.ending.HasField("seed")
    assert not any(g.HasField("prefill_tokens") or g.top_tokens for g in received.generations)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"do_sample": True, "seed": 0}, {"temperature": 1, "seed": 0}),
        ({"temperature": 2}, {"temperature": 2, "seed": 7}),
        ({"top_k": 5}, {"top_k": 5, "seed": 7}),
        ({"top_p": 0.75}, {"top_p": 0.75, "seed": 7}),
        ({"typical_p": 0.5}, {"typical_p": 0.5, "seed": 7}),
        ({"repetition_penalty": 2}, {"repetition_penalty": 2}),
        ({"frequency_penalty": -1}, {"frequency_penalty": -1}),
        (dict.fromkeys(["temperature", "top_p", "typical_p", "repetition_penalty"], 0), {}),
    ],
)
def test_sampling_is_that_of_the_shards_own_service(tiny_router, tiny_shard, theirs, ours):
    request = tiny_router.request(0, "hello", 12, ignore_eos=True, top_n_tokens=3, **theirs)
    received = tiny_router.run(request)[0]
    same = pb.Request(text="hello", max_new_tokens=12, ignore_eos=True, top_n_tokens=3)
    same.MergeFrom(pb.Request(sampling=ours, logprob_source=pb.LOGPROB_SOURCE_SAMPLER))
    tokens = [output.tokens[0] for output in tiny_shard.stub.Generate(same)]
    assert received.ids == [token.id for token in tokens]
    assert received.logprobs == pytest.approx([token.logprob for token in tokens], abs=1e-4)
    for generation, token in zip(received.generations, tokens, strict=True):
        [top] = generation.top_tokens
        assert list(zip(top.ids, top.texts, strict=True)) == [(c.id, c.piece) for c in token.top]
    ending = received.ending
    assert (ending.seed if ending.HasField("seed") else None) == ours.get("seed")


def test_prompt_logprobs_are_transformers(tiny_router, tiny_model):
    received = tiny_router.run(tiny_router.request(0, tokenizers.TEXT, 2, prefill_logprobs=True))
    first, second = received[0].generations
    ids, scored = TOKENIZER.encode(tokenizers.TEXT).ids, first.prefill_tokens
    assert (scored.ids, "".join(scored.texts)) == (ids, "<s>" + tokenizers.TEXT)
    expected = Reference(tiny_model).logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert list(scored.logprobs) == pytest.approx([math.nan, *expected], abs=2e-3, nan_ok=True)
    assert not second.HasField("prefill_tokens")


def prompt_of(router, text, **fields):
    reply = router.prefill(router.request(0, text, 1, prefill_logprobs=True, **fields))
    return "".join(reply.generations[0].prefill_tokens.texts)


def test_a_prompt_of_more_steps_than_the_shard_runs_ahead_is_scored(router):
    assert prompt_of(router, " one" * 1200) == "<s>" + " one" * 1200


def test_truncating_keeps_the_special_tokens_and_the_end(router):
    assert prompt_of(router, " red" * 200_000 + " one two", truncate=4) == "<s> red one two"
    assert prompt_of(router, " one two", truncate=1) == " two"


def test_a_chats_prompt_does_not_get_a_second_bos(router):
    as_chat = {"add_special_tokens": False} if router.version == 3 else {}
    assert prompt_of(router, "<s> one", **as_chat) == "<s> one"


def test_a_bos_that_a_v2_router_did_not_count_costs_a_token_and_not_the_batch(tiny_shard):
    router, text = TgiRouter(tiny_shard.channel, 2), " one" * 500
    assert len(router.run(router.request(0, text, 12, ignore_eos=True))[0].ids) == 11
    assert status_of(lambda: router.run(router.request(0, text, 13)))[0] == StatusCode.OUT_OF_RANGE


SCHEMA = {"properties": {"a": {"enum": ["b", "c"]}}, "required": ["a"], "type": "object"}
# In the style of the regular expressions that TGI's router makes from schemas.
PATTERN = r'\{[ ]?"a"[ ]?:[ ]?"([^"\\\x00-\x1F\x7F-\x9F]|\\["\\]){1,3}"[ ]?\}'


def test_grammars_are_enforced(tiny_router):
    schema = json.dumps(SCHEMA | {"additionalProperties": False})
    received = tiny_router.run(
        tiny_router.request(0, "a", 300, grammar=schema, grammar_type=tgi.GRAMMAR_TYPE_JSON),
        tiny_router.request(1, "a", 300, grammar=PATTERN, grammar_type=tgi.GRAMMAR_TYPE_REGEX),
    )
    assert json.loads(received[0].text) in ({"a": "b"}, {"a": "c"})
    assert re.fullmatch(PATTERN, received[1].text)


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"watermark": True}, "INVALID_ARGUMENT", "Watermarking"),
        ({"input_chunks": tgi.Input(chunks=[IMAGE])}, "INVALID_ARGUMENT", "Images"),
        ({"chunk_len": 1}, "INVALID_ARGUMENT", "chunk_len"),
        ({"adapter_id": "sql", "add_special_tokens": True}, "INVALID_ARGUMENT", "no adapter 'sql'"),
        ({"top_p": 2}, "INVALID_ARGUMENT", "top_p"),
        ({"temperature": math.nan}, "INVALID_ARGUMENT", "temperature"),
        ({"max_new_tokens": 0}, "INVALID_ARGUMENT", "max_new_tokens"),
        ({"text": ""}, "INVALID_ARGUMENT", "empty"),
        ({"grammar": "a"}, "INVALID_ARGUMENT", "grammar_type"),
        ({"grammar": "(", "grammar_type": "GRAMMAR_TYPE_REGEX"}, "INVALID_ARGUMENT", "grammar"),
        ({"max_new_tokens": 2**20}, "OUT_OF_RANGE", "max_new_tokens"),
        ({"text": POISON}, "INTERNAL", "NaN"),
    ],
)
def test_a_bad_request_fails_its_prefill_and_no_other(router, scripted_shard, fields, code, cause):
    running = router.prefill(router.request(0, " one")).batch
    bad = router.request(2, **{"text": "x"} | fields)
    status, message = status_of(lambda: router.prefill(router.endless(1), bad, batch_id=1))
    assert status.name == code
    assert re.match(f"Request 2: .*{cause}", message)
    assert router.finish(running)[0].text == COUNT
    assert num_requests(scripted_shard) == 0


def test_a_prompt_over_the_limit_is_refused_unless_it_is_truncated(tiny_router):
    text = " one" * 600
    code, message = status_of(lambda: prompt_of(tiny_router, text))
    assert (code, "511 tokens" in message) == (StatusCode.OUT_OF_RANGE, True)
    assert prompt_of(tiny_router, text, truncate=511) == "<s>" + " one" * 510


def test_the_model_name_in_a_chat_is_not_taken_for_an_adapter(scripted_shard, scripted_model):
    router = TgiRouter(scripted_shard.channel, 3)
    received = router.run(
        router.request(0, " one", adapter_id="any-name", add_special_tokens=False),
        router.request(1, " one", adapter_id=str(scripted_model)),
    )
    assert received[0].text == received[1].text == COUNT


def test_a_request_that_fails_later_fails_one_decode_and_the_others_lose_nothing(router):
    poisoned = router.request(1, "x", grammar=f"{POISON} x+", grammar_type=tgi.GRAMMAR_TYPE_REGEX)
    batch = router.prefill(router.request(0, " one"), poisoned).batch
    code, message = status_of(lambda: router.decode(batch))
    assert (code, message[:10]) == (StatusCode.INTERNAL, "Request 1:")
    assert router.finish(batch)[0].text == COUNT


def test_malformed_calls_are_refused_and_change_nothing(router):
    held = router.prefill(router.request(0, " one")).batch
    twin = router.stub.Prefill(tgi.PrefillRequest(batch={"id": 1, "requests": [router.endless(0)]}))
    for call, code in (
        (lambda: router.prefill(batch_id=2), "INVALID_ARGUMENT"),
        (lambda: router.prefill(*[router.endless(1)] * 2, batch_id=2), "INVALID_ARGUMENT"),
        (lambda: router.prefill(router.endless(1), cached_batch=held), "INVALID_ARGUMENT"),
        (lambda: router.prefill(router.endless(1), batch_id=held.id), "ALREADY_EXISTS"),
        (lambda: router.stub.Decode(tgi.DecodeRequest()), "INVALID_ARGUMENT"),
        (lambda: router.decode(held, twin.batch), "INVALID_ARGUMENT"),
        (lambda: router.decode(held, tgi.CachedBatch(id=9)), "NOT_FOUND"),
        (lambda: router.filter(9, 0), "NOT_FOUND"),
    ):
        assert status_of(call)[0].name == code
    assert router.finish(held)[0].text == COUNT


def test_a_full_batch_leaves_no_budget_refuses_more_and_passes_the_probe(router):
    capacity = router.start()[2].max_supported_total_tokens
    assert len(router.probe().generations) == 1
    batch = router.prefill(*map(router.endless, range(SLOTS))).batch
    assert batch.max_tokens >= capacity
    code, message = status_of(lambda: router.prefill(router.endless(99), batch_id=1))
    assert code == StatusCode.RESOURCE_EXHAUSTED
    assert f"--max-batch-size {SLOTS}" in message
    assert not router.probe().generations
    assert router.filter(batch.id, 0).batch.max_tokens < capacity
    assert router.prefill(router.endless(99), batch_id=1).batch.size == 1


def waiting_prefill(router, shard):
    """A batch of two, which has taken the shard's last place and waits for another."""
    others = Batch(shard, *map(endless, range(SLOTS - 1)))
    batch = tgi.Batch(requests=[router.endless(0), router.endless(1)])
    call = router.stub.Prefill.future(tgi.PrefillRequest(batch=batch), timeout=120)
    wait_until(lambda: num_requests(shard) == SLOTS)
    return others, call


def test_prefill_waits_for_room_that_others_hold(router, scripted_shard):
    others, call = waiting_prefill(router, scripted_shard)
    assert not call.done()
    others.filter(close=True)
    assert call.result().batch.request_ids == [0, 1]


def test_a_caller_that_leaves_during_prefill_leaves_nothing(router, scripted_shard):
    others, call = waiting_prefill(router, scripted_shard)
    call.cancel()
    wait_until(lambda: num_requests(scripted_shard) == SLOTS - 1)
    others.filter(close=True)
    assert router.prefill(*map(router.endless, range(SLOTS))).batch.size == SLOTS


def test_a_batch_cleared_during_its_prefill_leaves_nothing(router, scripted_shard):
    others, call = waiting_prefill(router, scripted_shard)
    router.clear()
    others.filter(close=True)
    assert call.exception().code() == StatusCode.ABORTED
    assert num_requests(scripted_shard) == 0


def test_a_caller_that_vanishes_loses_its_batches_after_the_lease(tiny_shard):
    routers = [TgiRouter(tiny_shard.channel, version) for version in (2, 3)]
    batches = [router.prefill(router.endless(0)).batch for router in routers]
    wait_until(lambda: num_requests(tiny_shard) == 0)
    assert tiny_shard.stub.Describe(pb.DescribeRequest()).status.kv_tokens_used == 0
    for router, batch in zip(routers, batches, strict=True):
        assert status_of(lambda r=router, b=batch: r.decode(b))[0] == StatusCode.NOT_FOUND


@pytest.mark.slow
def test_a_wait_for_room_ends_and_costs_the_running_batch_no_lease(tiny_shard):
    router = TgiRouter(tiny_shard.channel, 3)
    running = router.prefill(router.endless(0)).batch
    long = {"text": "x", "max_new_tokens": 400, "ignore_eos": True}
    others = Batch(tiny_shard, *(pb.Request(id=n, **long) for n in range(SLOTS - 1)))

    def try_twice():
        return [status_of(lambda: router.prefill(router.endless(1), batch_id=1)) for _ in range(2)]

    with ThreadPoolExecutor(1) as pool:
        trying = pool.submit(try_twice)
        while wait([trying], timeout=0.5).not_done:
            others.decode()
    for code, message in trying.result():
        assert (code, "full for 2 s" in message) == (StatusCode.RESOURCE_EXHAUSTED, True)
    assert router.decode(running).batch.request_ids == [0]
    router.clear()
    others.filter(close=True)


@pytest.mark.slow
def test_a_draining_shard_finishes_its_batch_and_takes_no_other(scripted_model):
    with Shard(scripted_model) as shard:
        router = TgiRouter(shard.ready().channel, 3)
        batch = router.prefill(router.request(0, " one")).batch
        shard.popen.terminate()
        shard.wait_for_log("Draining")
        for call in (lambda: router.stub.Health(tgi.HealthRequest()), router.probe):
            assert status_of(call)[0] == StatusCode.UNAVAILABLE
        assert router.finish(batch)[0].text == COUNT
        assert shard.wait_for_exit() == 0


def test_grpcurl_needs_only_reflection(scripted_shard, version):
    method = f"generate.v{version}.TextGenerationService/Info"
    command = [grpcurl(), "-plaintext", scripted_shard.address, method]
    assert json.loads(subprocess.check_output(command, timeout=60))["requires_padding"]
