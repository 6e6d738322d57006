"""The parts of the adapter for TGI's protocol that need no process."""

import random
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.phases import Phase
from shardline_shard.base.request import Request
from shardline_shard.service.batches import Batches
from shardline_shard.service.callers import Caller
from shardline_shard.service.gate import CALLER
from shardline_shard.service.tgi.lockstep import Lockstep
from shardline_shard.service.tgi.requests import last_ids
from shardline_shard.service.tgi.servicer import TgiServicer
from tests.support import tokenizers
from tests.support.engines import fake_continuation, fake_engine, random_prompts


@pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.sentencepiece])
def test_the_end_of_a_long_text_has_the_tokens_that_the_whole_has(make):
    tokenizer, words = make(), [*tokenizers.TEXT.split(), "😀", "\n"]
    text = " ".join(random.Random(0).choices(words, k=12_000))
    whole = tokenizer.encode(text, add_special_tokens=False).ids
    for count in (1, 3000, 4000, 9000, len(whole), len(whole) + 1):
        assert last_ids(tokenizer, text, count) == whole[-count:]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=6))
def test_every_request_gets_each_turn_though_kv_holds_only_one(lengths):
    engine, _ = fake_engine(num_blocks=16, max_outputs_ahead=2)
    batches, owned = Batches(engine, lease_s=60), {}
    running, prompts = Lockstep(batches, owned), random_prompts(n for n, _ in lengths)
    received = [[] for _ in lengths]

    def step():
        batches.deliver(engine.step())

    def take(batch):
        for _ in range(1000):
            if all(stream.waiting for stream in batch.streams.values()):
                break
            step()
        for turn in batch.take_turns():
            received[turn.request_id] += turn.tokens.ids

    for n, (_, num_new) in enumerate(lengths):
        for _ in range(100):  # those that are running pause, which makes their blocks spare
            step()
        new = Lockstep(batches, owned)
        new.add(
            pb.Request(id=n), engine.prepare(Request(prompts[n], num_new, prompt_logprobs=True))
        )
        take(new)
        running.absorb(new)
        take(running)
    while running.streams:
        take(running)

    assert received == [fake_continuation(p, n) for p, (_, n) in zip(prompts, lengths, strict=True)]
    assert (engine.load().num_requests, engine.load().kv_tokens_used) == (0, 0)


@pytest.mark.parametrize(("windows", "capacity"), [((None,), 64), ((None, 8), 32)])
async def test_short_requests_spend_the_routers_budget_as_they_fill_the_blocks(windows, capacity):
    """A short request takes a block in each table, so a window saves it nothing."""
    engine, _ = fake_engine(num_blocks=16, block_size=4, max_total_tokens=24, windows=windows)
    serving = SimpleNamespace(model=SimpleNamespace(engine=engine))
    shard = SimpleNamespace(
        config=ShardConfig("m"), phase=Phase.READY, settled=AsyncMock(), serving=serving
    )
    servicer = TgiServicer(shard, 3, "", None)
    assert (await servicer.Warmup(tgi.WarmupRequest(), None)).max_supported_total_tokens == capacity

    CALLER.set(caller := Caller(64))
    batch = Lockstep(Batches(engine, lease_s=60), caller.batches)
    batch.name, ids = (3, 0), range(capacity // 8)
    for n, prompt in enumerate(random_prompts(5 for _ in ids)):
        batch.add(pb.Request(id=n), engine.prepare(Request(prompt, 3)))
    kept = await servicer.FilterBatch(tgi.FilterBatchRequest(request_ids=ids), None)
    assert (kept.batch.max_tokens, engine.load().free_tokens) == (capacity, 0)
