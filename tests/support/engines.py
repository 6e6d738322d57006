"""Engines in this process: on real models, and on a fake device that is easy to check."""

import math
import random
import time
import zlib
from collections import defaultdict
from dataclasses import replace
from pydoc_data.topics import topics

from msgspec import structs

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Choice, ChunkResult
from shardline_shard.base.request import Request
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.memory import Needs, plan_memory
from shardline_shard.sampling.detokenizer import Vocabulary
from shardline_shard.startup.assembly import load_model
from tests.support import tokenizers
from tests.support.models import Reference

VOCABULARY = Vocabulary(tokenizers.byte_level(), [tokenizers.EOS])
ROUNDED_INPUTS = 5e-3  # what the CPU kernels' int16 inputs may do to a tiny model's logprob


def load(model, **settings):
    settings = {"skip_self_check": True} | settings
    return load_model(ShardConfig(str(model), **settings), lambda phase, detail: None, Group())


def finish_all(engine, outputs=None):
    """Step until every request has ended. Returns each sequence's outputs."""
    outputs = defaultdict(list) if outputs is None else outputs
    for _ in range(100_000):
        if not engine.load().num_requests:
            return outputs
        stepped = engine.step()
        if not engine.last_plan:
            time.sleep(0.0005)  # a grammar is being compiled
        for sequence, output in stepped:
            engine.confirm(sequence)
            outputs[sequence].append(output)
    raise AssertionError("the engine stopped making progress")


def generate(engine, requests):
    """The tokens of requests that arrive together."""
    sequences = [engine.submit(request) for request in requests]
    outputs = finish_all(engine)
    return [tokens_of(outputs[sequence]) for sequence in sequences]


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [tuple(rng.randrange(3, 300) for _ in range(length)) for length in lengths]


def assert_matches(model, engine, prompts=None, **options):
    """Batched, and then alone."""
    prompts = prompts or random_prompts([3, 40])
    reference, requests = Reference(model), [Request(p, 16, ignore_eos=True) for p in prompts]
    for group in (requests, *([request] for request in requests)):
        for request, tokens in zip(group, generate(engine, group), strict=True):
            assert len(tokens) == 16
            ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
            reference.assert_greedy(request.prompt_ids, ids, logprobs, **options)


def prose(tokenizer, num_tokens):
    """From the language reference that comes with Python."""
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))
    ids = tokenizer.encode(" ".join(text.split())).ids[:num_tokens]
    assert len(ids) == num_tokens
    return ids


def perplexity(engine, num_tokens=2048):
    """Of that prose, in stretches of 512 tokens."""
    ids = prose(engine.vocabulary.tokenizer, num_tokens)
    for start in range(0, num_tokens, 512):
        engine.submit(Request(tuple(ids[start : start + 512]), 1, prompt_logprobs=True))
    outputs = (output for own in finish_all(engine).values() for output in own)
    logprobs = [
        t.logprob for output in outputs for t in output.prompt_tokens if t.logprob is not None
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def fake_next(token_ids):
    """The fake model: an ordinary token that depends on every token so far.

    It often repeats the last but one, so that some drafts are right.
    """
    digest = zlib.crc32(repr(list(token_ids)).encode())
    return 10 + digest % 90 if digest % 5 == 0 or len(token_ids) < 2 else token_ids[-2]


def fake_continuation(prompt_ids, count):
    token_ids = list(prompt_ids)
    for _ in range(count):
        token_ids.append(fake_next(token_ids))
    return token_ids[len(prompt_ids) :]


class FakeDevice:
    """Its "KV" for a position, like its recurrent state, is the whole prefix. So a block or a slot
    that is wrongly shared, stale or overwritten is caught when it is read."""

    def __init__(self, limits):
        self.plans = []
        self.during_step = lambda: None
        self._limits = limits
        self._kv = {}
        self._states = {}
        self._last = []
        self._tables = {}
        self.launched_when_read = []

    def run(self, plan):
        self.plans.append([(chunk.start, chunk.end) for chunk in plan])
        self.during_step()
        plan = [*map(self._fed, plan)]
        for chunk in plan:
            self._kv |= self._expected(chunk, lambda window, chunk=chunk: chunk.start)
        if self._limits.num_slots:
            self._recur(plan)
        self._last = [self._answer(chunk) for chunk in plan]
        return self._read(self._last)

    def _read(self, results):
        self.launched_when_read.append(len(self.plans))
        yield from results

    def _fed(self, chunk):
        """With what the step before chose, and checked against the tables that it has been sent."""
        span = chunk.span
        for known, table in zip(self._tables.get(span.key, ()), span.tables, strict=False):
            assert table[: len(known)] == known
        self._tables[span.key] = [[*table] for table in span.tables]
        if (last := span.token_ids[-1]) >= 0:
            return chunk
        ids = [*chunk.token_ids, self._last[-1 - last].choice.id]
        return structs.replace(chunk, token_ids=ids)

    def _expected(self, chunk, first_position):
        size, kv = self._limits.block_size, {}
        for number, (table, window) in enumerate(
            zip(chunk.tables, self._limits.windows, strict=True)
        ):
            for position in range(max(0, first_position(window)), chunk.end):
                block = table[position // size]
                assert 0 <= block < self._limits.num_blocks
                assert (block, position % size) not in kv
                kv[block, position % size] = number, chunk.token_ids[: position + 1]
        return kv

    def _recur(self, plan):
        for chunk in plan:
            source, target = chunk.slots
            assert 0 <= target < self._limits.num_slots
            assert not any(target in other.slots for other in plan if other is not chunk)
            assert chunk.start == 0 or self._states[source] == chunk.token_ids[: chunk.start]
            self._states[target] = chunk.token_ids[: chunk.end - chunk.num_drafted]

    def _answer(self, chunk):
        seen = self._expected(chunk, lambda window: chunk.start + 1 - window if window else 0)
        assert {place: self._kv[place] for place in seen} == seen
        assert all(chunk.start < position <= chunk.end for position in chunk.scored)
        scored = [Choice(chunk.token_ids[p], -float(p)) for p in chunk.scored]
        if not chunk.samples:
            return ChunkResult(scored)
        chosen = []
        for length in range(chunk.end - chunk.num_drafted, chunk.end + 1):
            chosen.append(Choice(fake_next(chunk.token_ids[:length]), -1.0))
            if chunk.token_ids[length : length + 1] != [chosen[-1].id]:
                break
        return ChunkResult(scored, chosen.pop(), chosen)


def limits_with(num_blocks, context_length, **settings):
    """The limits of a plain model, on a device that can afford so many blocks."""
    config = ShardConfig("m", **settings)
    can = replace(config.kind, kv_share=1)
    return plan_memory(config, can, Needs(context_length, 1), num_blocks).limits


def fake_engine(
    *, num_blocks=16, block_size=4, step_tokens=8, chunks=True, reuses=True, ahead=False, **limits
):
    total = limits.pop("max_total_tokens", num_blocks * block_size)
    limits = Limits(
        max_input_tokens=total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=step_tokens,
        num_blocks=num_blocks,
        block_size=block_size,
        **{"max_batch_size": 64} | limits,
    )
    device = FakeDevice(limits)
    can = Capabilities(chunks, reuses, True, checks_drafts=True, is_asynchronous=ahead)
    return Engine(device, can, limits, VOCABULARY), device
