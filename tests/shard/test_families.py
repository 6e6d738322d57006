"""Every family, with every feature. A record is tested by being added to `FAMILIES`.

`make test-families` runs the whole matrix, with its parts in test_mixes.py and gpu/.
"""

import re
from functools import cache

import pytest

from shardline_shard.base.request import Request
from shardline_shard.executors.static import xla
from shardline_shard.model import families
from shardline_shard.ops.cpu.library import supported_sets
from tests.support.adapters import save_adapters
from tests.support.breadth import TYPICAL, mostly_slow
from tests.support.engines import assert_matches, generate, load, random_prompts
from tests.support.models import FAMILIES, GRANITE_MOE, Reference, save_tiny
from tests.support.ranks import split_engine
from tests.support.static import SETTINGS, Uncompiled, assert_features_match

every_family = pytest.mark.parametrize("family", mostly_slow(FAMILIES, *TYPICAL))
FUSED = r"\.experts\.\w+_proj$"
# These have only a wrapper's tests, in test_wrappers.py.
ELSEWHERE = {"qwen3_vl_text", "qwen3_vl_moe_text", "kimi_k2"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def saved(family):
        folder = save_tiny(tmp_path_factory.mktemp("family"), family)
        return folder, Reference(folder).model

    return saved


def test_no_record_is_left_out():
    assert {name.partition(",")[0] for name in FAMILIES} | ELSEWHERE == set(families.FAMILIES)


@pytest.mark.parametrize("plain", mostly_slow([False, True], False))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_transformers(models, family, plain):
    folder, reference = models(family)
    model = load(folder, disable_custom_kernels=plain, max_batch_prefill_tokens=50)
    assert "transformers" not in model.device
    assert not [each for each in model.decisions if each.topic == "warning"]
    assert_matches(reference, model.engine, random_prompts([1, 32, 150]))


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
@every_family
def test_every_family_is_the_same_to_the_last_bit_in_any_company(models, family):
    folder, _ = models(family)
    requests = [Request(p, 16, ignore_eos=True) for p in random_prompts([1, 7, 33, 60, 5, 9, 90])]
    engine = load(folder, dtype="bfloat16", prefix_caching=False).engine
    crowded = load(folder, dtype="bfloat16", max_batch_prefill_tokens=11).engine
    assert generate(crowded, requests) == [generate(engine, [each])[0] for each in requests]


@pytest.mark.parametrize("num_ranks", mostly_slow([2, 5], 5))
@every_family
def test_every_family_matches_when_split(models, family, num_ranks):
    folder, reference = models(family)
    with split_engine(folder, num_ranks) as engine:
        assert_matches(reference, engine, random_prompts([30]))


@pytest.mark.parametrize("num_devices", mostly_slow([1, 3], 3))
@every_family
def test_every_family_has_drafts_scores_and_cached_prefixes_in_static_graphs(
    models, monkeypatch, family, num_devices
):
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)
    folder, reference = models(family)
    engine = load(folder, device="xla", num_shard=num_devices, **SETTINGS).engine
    assert_features_match(reference, engine)


PRECISIONS = [
    ("float32", None),
    ("bfloat16", None),
    ("float16", None),
    (None, "int8"),
    (None, "int4"),
]


@pytest.mark.parametrize(("dtype", "quantize"), mostly_slow(PRECISIONS, PRECISIONS[1]))
@every_family
def test_every_family_is_verified_before_it_is_ready(models, tmp_path, family, dtype, quantize):
    settings = {"skip_self_check": False, "cache_dir": str(tmp_path), "quantize": quantize}
    assert load(models(family)[0], dtype=dtype, **settings).self_check.value == "verified"


@pytest.mark.slow
def test_a_trained_mixture_of_experts_is_verified_and_matches(tmp_path):
    model = load(GRANITE_MOE, dtype="float32", skip_self_check=False, cache_dir=str(tmp_path))
    assert (model.family, model.self_check.value) == ("granitemoe", "verified")
    prompt = model.engine.vocabulary.tokenizer.encode("The capital of France is").ids
    assert_matches(GRANITE_MOE, model.engine, [tuple(prompt)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "gemma4_text", "deepseek_v3"))
def test_every_family_takes_an_adapter_merged_and_for_each_request(models, tmp_path, family):
    folder, reference = models(family)
    # PEFT refuses to adapt the last product of Nemotron's Mamba.
    names = ["in_proj", "q_proj", "o_proj", "up_proj"] if family == "nemotron_h" else "all-linear"
    fused = {name for name, each in reference.named_parameters() if re.search(FUSED, name)}
    options = {"target_modules": names, "target_parameters": sorted(fused) or None}
    items, references = save_adapters(folder, tmp_path, own=options)
    [prompt] = random_prompts([9])

    def assert_each_matches(engine, by_name):
        requests = [Request(prompt, 6, ignore_eos=True, adapter=name) for name in by_name]
        for reference, tokens in zip(by_name.values(), generate(engine, requests), strict=True):
            reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])

    assert_each_matches(load(tmp_path / "own").engine, {"": references["own"]})
    with split_engine(folder, 3, lora_adapters=items) as engine:
        assert_each_matches(engine, references)
