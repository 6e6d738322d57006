"""Check engines on a GPU, for the tests and the trial, in few enough steps for the interpreter."""

from unittest.mock import patch

import numpy as np
import torch

from shardline_shard.base.phases import SelfCheck
from shardline_shard.base.request import Request
from shardline_shard.engine.drafts import Drafter
from shardline_shard.ops.gpu.launches import Kernels
from shardline_shard.sampling.answers import answer
from shardline_shard.sampling.chooser import Chooser
from tests.support.engines import finish_all, generate, load, random_prompts, tokens_of
from tests.support.models import Reference, save_tiny
from tests.support.sampling import assert_as_reference, random_step

FEW_PROBES = {"max_batch_size": 2, "max_total_tokens": 16}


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


def compare_engine(gpu, folder, family):
    model = save_tiny(folder, family)
    loaded = load(model, device=gpu.device.type, cuda_graphs=(1, 4), max_batch_prefill_tokens=24)
    has_graphs = gpu.device.type == "cuda"
    assert loaded.device.endswith(f"Triton{', graphs for batches of 1, 4' * has_graphs})")
    assert_greedy(model, loaded.engine)


def compare_conversation(gpu, folder, family):
    """Two turns with drafts that are right at first, so each state is cached, reused and redone."""
    model = save_tiny(folder, family)
    settings = {"cuda_graphs": (1,), "speculate": 3, "max_batch_prefill_tokens": 32}
    engine, reference = load(model, device=gpu.device.type, **settings).engine, Reference(model)

    def draft(self, token_ids, most):
        ids = list(token_ids)
        for is_wrong in [False, True, False][:most]:
            ids.append(reference.logprobs(ids)[-1].topk(2).indices[int(is_wrong)].item())
        return ids[len(token_ids) :]

    [prompt] = random_prompts([57])  # a window of 24 has let go of its first block
    for num_cached in (0, 48):
        sequence = engine.submit(Request(prompt, 5, ignore_eos=True))
        with patch.object(Drafter, "draft", draft):
            outputs = finish_all(engine)[sequence]
        tokens, end = tokens_of(outputs), outputs[-1].end
        assert (end.generated_tokens, end.cached_tokens) == (5, num_cached)
        assert end.drafted_tokens > 0
        reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])
        prompt = (*prompt, *(token.id for token in tokens), 7, 8)


def compare_foreign_engine(gpu, folder):
    model = save_tiny(folder, "gpt_neox", intermediate_size=8)
    loaded = load(model, device=gpu.device.type)
    assert loaded.device == f"{gpu.device.type} ({gpu.name}, transformers)"
    assert gpu.runtime.memory_reserved() > 0
    assert_greedy(model, loaded.engine)


def run_self_check(
    gpu, folder, dtype, quantize=None, kv_cache_dtype=None, limits=FEW_PROBES, spread=0.1, **shape
):
    """Returns what it found."""
    model = save_tiny(folder / "model", spread=spread, **shape)
    settings = {"dtype": dtype, "quantize": quantize, "cache_dir": str(folder), **limits}
    settings["kv_cache_dtype"] = kv_cache_dtype
    loaded = load(model, device=gpu.device.type, skip_self_check=False, **settings)
    [found] = (each.value for each in loaded.decisions if each.topic == "self-check")
    assert "Triton" in loaded.device
    assert loaded.self_check is SelfCheck.VERIFIED, found
    return f"On {loaded.device}, {found}."


def compare_samplers(gpu, spelled_ids, size=20, count=120, is_fused=True):
    choosable = np.array(spelled_ids)
    plan, logits = random_step(0, size, count, choosable)
    stretches = torch.cat(logits).to(gpu.device).split(48)
    chooser = Chooser(size, spelled_ids)
    chooser.kernel = Kernels(torch.float32, gpu).choose if is_fused else None
    results = answer(chooser, plan, stretches)
    assert assert_as_reference(plan, logits, results, choosable) <= count * size / 5e6
