"""What --device neuron-legacy serves, what it refuses, and what it keeps between starts."""

import logging
import shutil
import tempfile
import threading
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.phases import Phase, SelfCheck
from shardline_shard.base.request import Request
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.model_config import read_spec
from shardline_shard.checkpoint.record import Record
from shardline_shard.executors.legacy import export, load
from shardline_shard.executors.legacy.shapes import choose_shapes
from shardline_shard.executors.static import cache as graphs
from shardline_shard.model.families import FAMILIES
from tests.support import legacy_device
from tests.support.engines import assert_matches, generate
from tests.support.models import Reference, edit_json, edit_tensors, save_tiny
from tests.support.processes import wait_until


@pytest.fixture(scope="module", autouse=True)
def _library():
    with legacy_device.installed():
        yield


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(cache):
    return lambda model, **settings: legacy_device.start(model, cache, **settings)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SERVED = {
    "a tied head": {"tie_word_embeddings": True},
    "another rope base": {"rope_theta": 1e6},
    "llama3 rope": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "mistral within its window": {"model_type": "mistral", "head_dim": 8, "sliding_window": 64},
}


@pytest.mark.parametrize("config", SERVED.values(), ids=SERVED)
def test_it_agrees_with_transformers(start, tmp_path, config):
    model = save_tiny(tmp_path / "model", **config)
    assert_matches(model, start(model).engine)


def test_an_older_spelling_of_rope_gives_the_same_model(start, tmp_path):
    model = save_tiny(tmp_path / "model", **SERVED["llama3 rope"])
    expected = Reference(model).model
    scaling = {"type" if key == "rope_type" else key: value for key, value in LLAMA3.items()}
    edit_json(
        model / "config.json", without=["rope_parameters"], rope_theta=5e5, rope_scaling=scaling
    )
    assert_matches(expected, start(model).engine)


def test_pickled_weights_are_served_and_nothing_is_written_beside_them(
    start, folder, tiny_model, tmp_path, monkeypatch
):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}

    before = stamps()
    assert_matches(tiny_model, start(folder).engine)
    assert stamps() == before
    assert not list(scratch.iterdir())


def test_a_tied_model_that_stores_only_its_head_is_served(start, tmp_path):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    expected = Reference(model).model
    edit_tensors(
        model / "model.safetensors",
        lambda t: {name.replace("model.embed_tokens", "lm_head"): t[name] for name in t},
    )
    assert_matches(expected, start(model).engine)


def test_an_adapter_is_merged_and_only_its_matrices_are_written(
    start, tiny_model, tmp_path, monkeypatch
):
    options = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(Reference(tiny_model).model, options)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    written, write = [], export._write
    monkeypatch.setattr(export, "_write", lambda f, n, r: (written.extend(n), write(f, n, r)))
    assert_matches(tuned, start(tmp_path / "adapter").engine)
    assert written == [f"model.layers.{layer}.self_attn.v_proj.weight" for layer in (0, 1)]


def test_too_little_scratch_space_is_named_and_a_plain_model_needs_none(start, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    start(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(Refusal, match=r"needs 0\.\d MB, and .* has 0\.0 MB free. Set TMPDIR"):
        start(folder)


def test_nan_in_a_tensor_that_is_only_linked_is_named(start, folder):
    edit_tensors(folder / "model.safetensors", lambda t: t["lm_head.weight"][5].fill_(torch.nan))
    with pytest.raises(Refusal, match=r"lm_head\.weight holds NaN"):
        start(folder)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str
)
def test_a_lower_precision_takes_effect_and_passes_the_self_check(start, tiny_model, settings):
    model = start(tiny_model, skip_self_check=False, **settings)
    assert model.self_check is SelfCheck.VERIFIED
    ((token,),) = generate(model.engine, [Request((5, 6, 7), 1)])
    exact = Reference(tiny_model).logprobs((5, 6, 7))[-1, token.id]
    assert 1e-5 < abs(token.logprob - exact) < 0.1


WINDOW = {"model_type": "mistral", "sliding_window": 24}
REFUSED = [
    ({"model_type": "qwen2"}, {}, "llama and mistral models, and not for qwen2"),
    ({"model_type": "mixtral"}, {}, "not for mixtral"),
    ({"model_type": "gpt_neox"}, {}, "cannot take --device neuron-legacy"),
    ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, {}, "no rope of type 'yarn'"),
    ({}, {"rope_scaling": "dynamic", "rope_factor": 2.0}, "no rope of type 'dynamic'"),
    ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, {}, "high_freq_factor to be above"),
    ({"head_dim": 12}, {}, "ignores head_dim, which is 12, and would use .* 8"),
    ({"attention_bias": True}, {}, "attention_bias"),
    ({"mlp_bias": True}, {}, "mlp_bias"),
    ({"hidden_act": "relu"}, {}, "silu in place of relu"),
    (WINDOW, {"max_total_tokens": 25}, "window of 24 .* --max-total-tokens to 24"),
    (WINDOW, {"max_input_tokens": 24}, "window of 24"),
    ({}, {"num_shard": 3}, "over 3 cores. Set --num-shard to one of 1, 2, 4"),
    ({}, {"num_nodes": 2}, "--num-nodes"),
    ({}, {"lora_adapters": ("tuned",)}, "--lora-adapters"),
]


@pytest.mark.parametrize(("changes", "settings", "message"), REFUSED)
def test_what_it_would_compute_wrongly_is_refused_before_any_weights(
    folder, changes, settings, message
):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", without=["architectures"], **changes)
    config = ShardConfig(str(folder), device="neuron-legacy", **settings)
    with pytest.raises(Refusal, match=message):
        inspect(config, Record(), download=False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('not the real one')", r"\(not the real one\).*only placeholders"),
        ("raise OSError('libnrt.so.1 is missing')", "libnrt.so.1"),
        ("__version__ = '0.9.474'", r"version 0\.9\.474, and 0\.13 or later"),
    ],
)
def test_a_placeholder_or_an_old_library_is_refused(start, tiny_model, tmp_path, source, message):
    (tmp_path / "transformers_neuronx.py").write_text(source)
    with legacy_device.installed(tmp_path), pytest.raises(Refusal, match=message):
        start(tiny_model)


def test_a_failure_of_the_compiler_is_named_and_keeps_nothing(
    start, tiny_model, cache, monkeypatch
):
    def fail(self, workers):
        raise RuntimeError("neuronx-cc was killed")

    monkeypatch.setattr(legacy_device.library().LlamaForSampling, "compile", fail)
    with pytest.raises(Refusal, match=r"could not start the model \(neuronx-cc was killed\)"):
        start(tiny_model)
    assert not cache.exists()


def test_a_long_compile_shows_signs_of_life(start, tiny_model, monkeypatch, caplog):
    model = legacy_device.library().LlamaForSampling
    compile_all, phases = model.compile, {}

    def slow(self, workers):
        assert phases[Phase.COMPILING] == "4 graphs (prefill and decode, at 128, 200 tokens)"
        wait_until(lambda: "Still compiling" in caplog.text)
        compile_all(self, workers)

    monkeypatch.setattr(model, "compile", slow)
    monkeypatch.setattr(load, "REPORT_EVERY_S", 0.01)
    monkeypatch.setattr(load, "POLL_S", 0.01)
    with caplog.at_level(logging.INFO):
        start(tiny_model, phases=phases, max_total_tokens=200)
    wait_until(lambda: all(thread.name != "compiling" for thread in threading.enumerate()))


@pytest.fixture
def compiles(start, monkeypatch):
    """Whether a start runs the compiler, which it must also say."""
    model, calls = legacy_device.library().LlamaForSampling, []
    compile_all = model.compile
    monkeypatch.setattr(model, "compile", lambda *args: calls.append(compile_all(*args)))

    def compiles(folder, *, checked=False, **settings):
        calls.clear()
        engine = start(folder, phases=(phases := {}), **settings).engine
        if checked:
            assert_matches(folder, engine, [(5, 6, 7)])
        assert bool(calls) == (Phase.COMPILING in phases)
        return bool(calls)

    return compiles


def test_a_second_fine_tune_of_one_base_compiles_nothing(compiles, tiny_model, tmp_path):
    assert compiles(tiny_model)
    other = save_tiny(tmp_path / "other", seed=1, tie_word_embeddings=True, eos_token_id=[2, 3])
    assert not compiles(other, checked=True)


def test_each_thing_that_changes_the_graphs_has_its_own_entry(compiles, folder, cache, monkeypatch):
    changes = [
        {},
        {"max_batch_size": 2},
        {"max_total_tokens": 32},
        {"num_shard": 2},
        {"dtype": "bfloat16"},
        {"quantize": "int8"},
        {"rope_factor": 2.0},
    ]
    assert all(compiles(folder, **settings) for settings in changes)
    assert not compiles(folder)
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    assert compiles(folder)
    for module in legacy_device.PACKAGES:
        monkeypatch.setattr(f"{module}.__version__", "9.9")
        assert compiles(folder)
    monkeypatch.setattr(graphs, "FORMAT_VERSION", 0)
    assert compiles(folder)
    assert len(list((cache / "neuron-legacy").iterdir())) == len(changes) + 4


DAMAGE = {
    "a cut graph": lambda entry: next(entry.glob("*.neff")).write_bytes(b"cut"),
    "a lost graph": lambda entry: next(entry.glob("*.neff")).unlink(),
    "a garbled manifest": lambda entry: (entry / "manifest.json").write_bytes(b"\xff{"),
    "no manifest": lambda entry: (entry / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt(compiles, tiny_model, cache, damage):
    compiles(tiny_model)
    (entry,) = (cache / "neuron-legacy").iterdir()
    damage(entry)
    assert compiles(tiny_model)
    assert not compiles(tiny_model)
    assert list(entry.parent.iterdir()) == [entry]


def test_an_entry_that_the_library_no_longer_accepts_is_rebuilt(compiles, tiny_model, monkeypatch):
    compiles(tiny_model)
    model = legacy_device.library().LlamaForSampling
    describe = model._descriptions
    monkeypatch.setattr(
        model, "_descriptions", lambda self: {f"0{n}": d for n, d in describe(self).items()}
    )
    assert compiles(tiny_model, checked=True)
    assert not compiles(tiny_model)


def test_a_cache_that_cannot_be_written_only_costs_a_warning(compiles, tiny_model, cache, caplog):
    cache.write_text("a file, since root may write to any folder")
    assert compiles(tiny_model, checked=True)
    assert "The compiled graphs are not kept" in caplog.text


def test_a_disk_that_fills_leaves_no_half_entry(compiles, tiny_model, cache, monkeypatch):
    model = legacy_device.library().LlamaForSampling
    save = model.save

    def fill(self, folder):
        save(self, folder)
        raise OSError("No space left on device")

    monkeypatch.setattr(model, "save", fill)
    assert compiles(tiny_model)
    assert not list((cache / "neuron-legacy").iterdir())


def real_spec(layers, hidden, heads, kv_heads, mlp, vocabulary, context, family="llama", **more):
    raw = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }
    return read_spec(raw | more, FAMILIES[family], "config.json", Record(), "config.json")


LLAMA_70B = real_spec(80, 8192, 64, 8, 28672, 128256, 8192)
CODE_LLAMA = real_spec(32, 4096, 32, 32, 11008, 32016, 16384)
MISTRAL = real_spec(32, 4096, 32, 8, 14336, 32000, 32768, "mistral", sliding_window=3000)
FOUR = {"max_batch_size": 4, "max_input_tokens": 3686, "max_total_tokens": 4096}


def shapes_of(spec, **settings):
    return choose_shapes(ShardConfig("", device="neuron-legacy", **settings), spec, "bfloat16")


@pytest.mark.parametrize(
    ("spec", "settings", "slots", "buckets"),
    [
        (LLAMA_70B, FOUR | {"num_shard": 24}, 4, [128, 512, 2048, 4096]),
        (CODE_LLAMA, FOUR | {"num_shard": 2}, 4, [128, 512, 2048, 4096]),
        (CODE_LLAMA, {"num_shard": 2}, 7, [128, 512, 2048, 4096]),
        (CODE_LLAMA, {"num_shard": 2, "max_batch_size": 32}, 32, [128, 512, 1008]),
        (CODE_LLAMA, {"num_shard": 2, "max_input_tokens": 7168}, 3, [128, 512, 2048, 8192]),
        (MISTRAL, {"num_shard": 2}, 16, [128, 512, 2048, 3000]),
    ],
)
def test_real_models_get_slots_and_buckets_that_fit(spec, settings, slots, buckets):
    shapes = shapes_of(spec, **settings)
    assert (shapes.limits.num_blocks, shapes.buckets) == (slots, buckets)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        (CODE_LLAMA, FOUR | {"num_shard": 2, "max_batch_size": 8}, "--max-batch-size to 7, or"),
        (
            LLAMA_70B,
            {"num_shard": 8},
            "KV for 0 tokens.* use --quantize int8, or raise --num-shard",
        ),
    ],
)
def test_what_does_not_fit_the_cores_is_refused_with_what_would(spec, settings, message):
    with pytest.raises(Refusal, match=message):
        shapes_of(spec, **settings)
