"""The parts of the adapter for TGI's protocol that need no process."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.request import Request
from shardline_shard.service.batches import Batches
from shardline_shard.service.tgi.lockstep import Lockstep
from shardline_shard.service.tgi.requests import last_ids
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
