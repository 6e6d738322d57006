"""Engines in this process: on real models, and on a fake device that is easy to check."""

import math
import random
import time
import zlib
from collections import defaultdict
from pydoc_data.topics import topics

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Capabilities, Choice, ChunkResult
from shardline_shard.base.request import Request
from shardline_shard.engine.engine import Engine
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


def perplexity(engine, num_tokens=2048):
    """Of the language reference that comes with Python, in stretches of 512 tokens."""
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))
    ids = engine.vocabulary.tokenizer.encode(" ".join(text.split())).ids[:num_tokens]
    assert len(ids) == num_tokens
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
    """Its "KV" for a position is the whole prefix, so a block that is wrongly shared, stale or
    overwritten is caught when it is read."""

    def __init__(self, block_size):
        self.plans = []
        self.during_step = lambda: None
        self._block_size = block_size
        self._slots = {}

    def run(self, plan):
        self.plans.append([(chunk.start, chunk.end) for chunk in plan])
        self.during_step()
        for chunk in plan:
            for position in range(chunk.start, chunk.end):
                self._slots[self._slot(chunk, position)] = chunk.token_ids[: position + 1]
        return [self._answer(chunk) for chunk in plan]

    def _slot(self, chunk, position):
        return chunk.tables[0][position // self._block_size], position % self._block_size

    def _answer(self, chunk):
        for position in range(chunk.end):
            assert self._slots[self._slot(chunk, position)] == chunk.token_ids[: position + 1]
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


def fake_engine(
    *, num_blocks=16, block_size=4, step_tokens=8, chunks=True, reuses=True, ahead=False, **limits
):
    total = num_blocks * block_size
    limits = Limits(
        max_input_tokens=total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=step_tokens,
        num_blocks=num_blocks,
        block_size=block_size,
        **{"max_batch_size": 64} | limits,
    )
    device = FakeDevice(block_size)
    can = Capabilities(chunks, reuses, True, checks_drafts=True, is_asynchronous=ahead)
    return Engine(device, can, limits, VOCABULARY), device
