from importlib import import_module

import pytest

from tests.support import engines
from tests.support.models import FAMILIES, save_tiny
from tests.support.served import TEXTS, assert_serves
from tests.support.static import MANY_EXPERTS, SETTINGS, assert_features_match
from tests.support.updating import assert_updates_match
from tests.xla.cases import broad
from tests.xla.counters import Counters

ROUNDED = [{"quantize": "int8"}, {"quantize": "int4"}]


def addresses(store):
    import_module("torch_xla.core.xla_model").wait_device_ops()
    core = import_module("torch_xla")._XLAC
    return [core._unsafe_buffer_pointer(cache) for cache in store.caches.values()]


@pytest.mark.parametrize("family", [broad(f, unless=f == "gemma3_text") for f in FAMILIES])
def test_a_family_matches_with_no_compile_no_trace_and_its_kv_in_place(serve, tmp_path, family):
    with serve(save_tiny(tmp_path, family), skip_self_check=True) as server:
        counters, before = Counters(), addresses(server.store)
        assert_serves(server, tmp_path)
        sampled = server.generate(TEXTS[2], top_p=0.9, max_new_tokens=4, decoder_input_details=True)
        assert all(token["logprob"] < 0 for token in sampled["details"]["prefill"][1:])
        counters.assert_only_ran_graphs()
        assert addresses(server.store) == before


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e4m3fn"}, *map(broad, ROUNDED)],
    ids=str,
)
def test_fewer_bits_pass_the_self_check(serve, tmp_path, settings):
    with serve(save_tiny(tmp_path, spread=0.05), **settings) as server:
        assert server.get("/info").json()["self_check"] == "verified"


def test_recurrent_state_stays_in_place_through_drafts_scores_and_the_prefix_cache(
    tmp_path, cache_dir, stores
):
    model = save_tiny(tmp_path, "qwen3_5_moe_text", **MANY_EXPERTS)
    engine = engines.load(model, device="xla", cache_dir=str(cache_dir), **SETTINGS).engine
    counters, before = Counters(), addresses(stores[-1])
    assert_features_match(model, engine)
    counters.assert_only_ran_graphs()
    assert addresses(stores[-1]) == before


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_a_recurrent_model_passes_the_self_check(serve, tmp_path, settings):
    model = save_tiny(tmp_path, "qwen3_5_moe_text", spread=0.05, **MANY_EXPERTS)
    with serve(model, **settings) as server:
        assert server.get("/info").json()["self_check"] == "verified"


def test_a_second_fine_tune_compiles_nothing(serve, cache_dir, tmp_path):
    first, second = (save_tiny(tmp_path / str(n), seed=n, intermediate_size=64) for n in (1, 2))
    before = set(cache_dir.glob("graphs/*/*"))
    with serve(first):
        filled, counters = set(cache_dir.glob("graphs/*/*")), Counters()
    with serve(second) as server:
        assert_serves(server, second)
    assert (len(filled - before), counters.times("CompileTime")) == (3, 0)
    assert set(cache_dir.glob("graphs/*/*")) == filled


def test_adapters_and_new_weights_compile_nothing(tmp_path, cache_dir):
    old, new = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (1, 2))
    own = {"update_root": str(tmp_path), "num_shard": 1, "max_loras": 2, "max_lora_rank": 4}
    model = engines.load(old, device="xla", cache_dir=str(cache_dir), **SETTINGS | own)
    counters = Counters()
    assert_updates_match(model, tmp_path, old, new)
    counters.assert_only_ran_graphs()
