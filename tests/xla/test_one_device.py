import re
from importlib import import_module

import pytest
import torch

from shardline_shard.devices.static.xla import XlaRuntime
from tests.support.engines import load
from tests.support.models import FAMILIES, save_tiny
from tests.support.served import TEXTS, assert_serves
from tests.xla.counters import Counters


def addresses(store):
    import_module("torch_xla.core.xla_model").wait_device_ops()
    core = import_module("torch_xla")._XLAC
    return [core._unsafe_buffer_pointer(cache) for cache in store.caches.values()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_with_no_compile_no_trace_and_its_kv_in_place(serve, tmp_path, family):
    with serve(save_tiny(tmp_path, family), skip_self_check=True) as server:
        counters, before = Counters(), addresses(server.store)
        assert_serves(server, tmp_path)
        sampled = server.generate(TEXTS[2], top_p=0.9, max_new_tokens=4, decoder_input_details=True)
        assert all(token["logprob"] < 0 for token in sampled["details"]["prefill"][1:])
        counters.assert_only_ran_graphs()
        assert addresses(server.store) == before


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_fewer_bits_pass_the_self_check(serve, tmp_path, settings):
    with serve(save_tiny(tmp_path, spread=0.05), **settings) as server:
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


def test_the_exported_graphs_keep_the_neuron_compilers_rules(tmp_path, cache_dir, monkeypatch):
    texts, compile_ = [], XlaRuntime.compile

    def export(self, graph, bucket):
        weights, caches = [*graph.store.weights.values()], [*graph.store.caches.values()]
        inputs = [each.to("xla") for each in graph.inputs(bucket)]
        with torch.no_grad():
            results = graph.run(bucket, weights, caches, inputs)
        texts.append(import_module("torch_xla")._XLAC._get_xla_tensors_hlo(results))
        return compile_(self, graph, bucket)

    monkeypatch.setattr(XlaRuntime, "compile", export)
    limits = {"max_batch_size": 2, "max_total_tokens": 128, "cache_dir": str(cache_dir)}
    load(save_tiny(tmp_path, "mixtral"), device="xla", quantize="int8", **limits)
    text = "".join(texts)
    assert len(texts) == 3
    assert not re.search(r" (sort|topk|while)\(|TopK|\bc(64|128)\[", text)
    # torch-xla itself widens indices and Python's scalars, and the compiler narrows them again.
    wide = set(re.findall(r"= [suf]64\[[\d,]*\]\S* ([\w-]+)\(", text))
    assert wide <= {"parameter", "constant", "convert", "broadcast", "reshape"}, wide
