"""Check an engine in few enough steps for Triton's interpreter."""

from shardline_shard.engine.request import Request
from tests.support.engines import generate, random_prompts
from tests.support.models import Reference


def assert_greedy(model, engine, lengths=(3, 30, 18), counts=(5, 3, 2)):
    """The batch shrinks from three to one, so a graph is padded, and one follows another."""
    requests = [
        Request(prompt, count, ignore_eos=True)
        for prompt, count in zip(random_prompts(lengths), counts, strict=True)
    ]
    reference = Reference(model)
    for request, tokens in zip(requests, generate(engine, requests), strict=True):
        assert len(tokens) == request.max_new_tokens
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        reference.assert_greedy(request.prompt_ids, ids, logprobs)
