import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.support.models import save_tiny
from tests.support.served import assert_serves
from tests.xla.counters import Counters

PROGRAMS = tempfile.TemporaryDirectory()
os.environ["XLA_FLAGS"] = f"--xla_dump_to={PROGRAMS.name} --xla_dump_hlo_as_text"


@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama", {"num_attention_heads": 8, "num_key_value_heads": 8}), ("mixtral", {})],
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

    programs = [f.read_text() for f in set(folder.glob("*after_optimizations.txt")) - earlier]
    assert len(programs) == 3
    own_part = rf"f32\[{len(pool)},{pool.shape[1] // 4}\]"
    for program in programs:
        assert re.search(r"input_output_alias=\{ \{0\}: \(\d+, ", program)
        assert re.search(rf"= {own_part}\S* parameter\(", program)
        assert not re.search(rf"= {own_part}\S* copy\(", program)
        # One sum after the embedding and two in each layer, and then the logits are gathered.
        collectives = re.findall(r" (all-\S+|collective-\S+|reduce-scatter)\(", program)
        assert collectives == ["all-reduce"] * 5 + ["all-gather"]
        assert re.search(r"= f32\[4,[14],90\]\S* all-gather\(", program)
