"""What the tests of static graphs share, on torch, on torch-xla and on the Neuron stand-in."""

from collections import Counter, defaultdict
from itertools import cycle

import pytest

from shardline_shard.base.group import Group
from shardline_shard.base.request import Request
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.static import xla
from shardline_shard.executors.static.graph import StackedGroup
from tests.support.engines import finish_all, random_prompts, tokens_of
from tests.support.models import Reference

# One layer of each kind, and so many experts that a lone token gathers its own.
MANY_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
SETTINGS = {
    "max_batch_size": 4,
    "max_total_tokens": 256,
    "max_batch_prefill_tokens": 100,
    "speculate": 3,
}


class Uncompiled:
    """In place of `XlaRuntime`: it runs each graph op by op on the CPU."""

    name, memory_bytes = "xla (uncompiled)", 2**30
    least_pool_bytes = xla.XlaRuntime.least_pool_bytes

    def __init__(self, config, dtype):
        self.shares = [Share(rank, config.num_parts) for rank in range(config.num_parts)]

    def place(self, values, split_axis):
        return values

    def fetch(self, values, split_axis):
        return values

    def collectives(self, store, dtype):
        count = len(self.shares)
        return StackedGroup(count, dtype, lambda x: x) if count > 1 else Group()

    def prepare(self, graph, buckets):
        pass

    def compile(self, graph, bucket):
        def run(inputs):
            weights, caches = graph.store.weights, graph.store.caches
            results = graph.run(bucket, weights.values(), [*caches.values()], inputs)
            caches.update(zip(caches, results, strict=False))
            return results[len(caches) :]

        return run, False


class Peeking:
    """A drafter that knows the reply. Its first, second and third guesses are wrong in turn."""

    def __init__(self, token_ids):
        self._token_ids, self._wrong = token_ids, cycle(range(3))

    def draft(self, token_ids, most):
        right, wrong = self._token_ids[len(token_ids) :][: max(0, most)], next(self._wrong)
        return [each ^ (at == wrong) for at, each in enumerate(right)]


def assert_features_match(model, engine):
    """Chunks, a scored prompt, drafts that are partly right and a cached prefix, in one batch."""
    reference, seen = Reference(model), Counter()
    long, scored, short = random_prompts([150, 23, 2])

    def check(requests, replies=()):
        sequences, outputs = [*map(engine.submit, requests)], defaultdict(list)
        for sequence, reply in zip(sequences, replies, strict=False):
            sequence.drafter = Peeking([*sequence.request.prompt_ids, *reply])
        while replies and engine.load().num_requests:
            for sequence, output in (stepped := engine.step()):
                engine.confirm(sequence)
                outputs[sequence].append(output)
            for sequence, chunk in engine.last_plan.items():
                num_right = sum(own is sequence for own, _ in stepped) - 1
                seen["partly right"] += 0 < num_right < chunk.num_drafted
        for request, own in zip(
            requests, map(finish_all(engine, outputs).get, sequences), strict=True
        ):
            prompt, tokens = request.prompt_ids, tokens_of(own)
            assert len(tokens) == request.max_new_tokens
            reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])
            seen["cached"] += own[-1].end.cached_tokens
            if request.prompt_logprobs:
                expected = reference.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
                logprobs = [t.logprob for output in own for t in output.prompt_tokens]
                assert logprobs[1:] == pytest.approx(expected, abs=2e-3)
            yield [t.id for t in tokens]

    first = [Request(prompt, 12, ignore_eos=True) for prompt in (long, short)]
    beside = Request(scored, 4, ignore_eos=True, prompt_logprobs=True)
    reply, short_reply, _ = check([*first, beside])
    next_turn = Request((*long, *reply, 7), 4, ignore_eos=True)
    [*check([first[0], next_turn], [reply])]
    [*check(first, [reply, short_reply])]
    assert seen["partly right"]
    assert seen["cached"] == 3 * 128
