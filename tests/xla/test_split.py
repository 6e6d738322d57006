import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.support import engines
from tests.support.models import save_tiny
from tests.support.served import assert_serves
from tests.support.static import SETTINGS, assert_features_match
from tests.support.updating import assert_updates_match
from tests.xla.cases import broad
from tests.xla.counters import Counters

PROGRAMS = tempfile.TemporaryDirectory()
os.environ["XLA_FLAGS"] = f"--xla_dump_to={PROGRAMS.name} --xla_dump_hlo_as_text"


def programs_since(earlier):
    """Those of the model. The sampler's own have no state, and must exchange nothing."""
    files = set(Path(PROGRAMS.name).glob("*after_optimizations.txt")) - earlier
    programs = [file.read_text() for file in files]
    of_sampler = [each for each in programs if "input_output_alias" not in each]
    assert not re.search(r" (all-\S+|collective-\S+|reduce-scatter)\(", "".join(of_sampler))
    return [each for each in programs if each not in of_sampler]


@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama", {"num_attention_heads": 8, "num_key_value_heads": 8}), broad("mixtral", {})],
    ids=["two KV heads each", "padded, with copies of KV heads"],
)
def test_four_devices_run_each_step_once_and_keep_their_kv(serve, tmp_path, family, shape):
    folder = Path(PROGRAMS.name)
    earlier = set(folder.iterdir())
    with serve(save_tiny(tmp_path, family, **shape), num_shard=4) as server:
        counters = Counters()
        assert_serves(server, tmp_path)
        server.generate("a", top_p=0.9, max_new_tokens=4)
        counters.assert_only_ran_graphs()

        counters = Counters()
        server.generate("The fox", max_new_tokens=20, ignore_eos=True)
        assert counters.executions == 20
        [pool] = server.store.caches

    programs = programs_since(earlier)
    assert len(programs) == 3
    own_part = rf"f32\[{len(pool)},{pool.shape[1] // 4}\]"
    for program in programs:
        assert re.search(r"input_output_alias=\{ \{0\}: \(\d+, ", program)
        assert re.search(rf"= {own_part}\S* parameter\(", program)
        assert not re.search(rf"= {own_part}\S* copy\(", program)
        # One sum after the embedding and two in each layer, and then the logits are gathered.
        collectives = re.findall(r" (all-\S+|collective-\S+|reduce-scatter)\(", program)
        assert collectives == ["all-reduce"] * 5 + ["all-gather"]
        assert re.search(r"= f32\[4,[124],90\]\S* all-gather\(", program)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_5_moe_text", {"num_experts": 8, "num_experts_per_tok": 2}),
        broad("qwen3_5_text", {}),
        broad("gemma3_text", {}),
    ],
    ids=["recurrent, with experts", "recurrent", "windows"],
)
def test_four_devices_keep_all_state_in_place_and_exchange_only_the_sums(
    tmp_path, cache_dir, stores, family, shape
):
    folder, model = Path(PROGRAMS.name), save_tiny(tmp_path, family, **shape)
    earlier, own = set(folder.iterdir()), {"num_shard": 4, "cache_dir": str(cache_dir)}
    engine = engines.load(model, device="xla", **own, **SETTINGS).engine
    counters = Counters()
    assert_features_match(model, engine)
    counters.assert_only_ran_graphs()

    programs = programs_since(earlier)
    assert len(programs) == 3
    num_sums = 1 + 2 * json.loads((model / "config.json").read_text())["num_hidden_layers"]
    for program in programs:
        for index, pool in enumerate(stores[-1].caches):
            sizes = ",".join(map(str, (len(pool), pool.shape[1] // 4, *pool.shape[2:])))
            [number] = re.findall(rf"\{{{index}\}}: \((\d+), ", program.partition("\n")[0])
            assert re.search(rf"= f32\[{sizes}\]\S* parameter\({number}\)", program)
            assert not re.search(rf"= f32\[{sizes}\]\S* copy\(", program)
        collectives = re.findall(r" (all-\S+|collective-\S+|reduce-scatter)\(", program)
        assert collectives == ["all-reduce"] * num_sums + ["all-gather"]


def test_adapters_and_new_weights_compile_nothing(tmp_path, cache_dir):
    old, new = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (1, 2))
    own = {"update_root": str(tmp_path), "num_shard": 4, "max_loras": 2, "max_lora_rank": 4}
    model = engines.load(old, device="xla", cache_dir=str(cache_dir), **SETTINGS | own)
    counters = Counters()
    assert_updates_match(model, tmp_path, old, new)
    counters.assert_only_ran_graphs()
