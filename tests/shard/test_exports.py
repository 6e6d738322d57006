"""optimum-neuron exports, as its older and its newer versions save them."""

import json
import logging
import shutil

import pytest

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from tests.support.engines import assert_matches, load
from tests.support.hub import Hub
from tests.support.models import edit_json
from tests.support.processes import Process, Shard

SHAPES = {"batch_size": 3, "sequence_length": 128, "checkpoint_revision": None}
OLDER = SHAPES | {"num_cores": 2, "auto_cast_type": "fp32", "compiler_version": "2.14.227.0"}
NEWER = SHAPES | {"tp_degree": 2, "torch_dtype": "float32", "neuronxcc_version": "2.19.8089.0"}


def export(folder, *, newer=False, checkpoint_id=None, **changes):
    """With a checkpoint_id, the export has no weights."""
    if checkpoint_id:
        (folder / "model.safetensors").unlink()
    else:
        (folder / "checkpoint").mkdir()
        shutil.move(folder / "model.safetensors", folder / "checkpoint")
        shutil.copy(folder / "config.json", folder / "checkpoint")
    changes["checkpoint_id"] = checkpoint_id
    if newer:
        (folder / "neuron_config.json").write_text(json.dumps(NEWER | changes))
        (folder / "model.pt").write_bytes(b"compiled")
    else:
        edit_json(folder / "config.json", neuron=OLDER | changes)
        (folder / "compiled").mkdir()
        (folder / "compiled/0a1b.neff").write_bytes(b"compiled")
    return folder


def inspected(folder, **settings):
    return inspect(ShardConfig(str(folder), **settings), Record(), download=True)


@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_an_export_is_served_with_its_own_batch_size_and_length(folder, tiny_model, newer, by_id):
    engine = load(
        export(folder, newer=newer, checkpoint_id=str(tiny_model) if by_id else None)
    ).engine
    assert (engine.limits.max_batch_size, engine.limits.max_total_tokens) == (3, 128)
    assert_matches(tiny_model, engine)


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ({}, {"auto_cast_type": "bf16"}, {"max_total_tokens": 128, "dtype": "bfloat16"}),
        ({"dtype": "float16", "max_total_tokens": 200}, {}, {}),
        ({"dtype": "float16", "max_input_tokens": 128}, {}, {}),
        ({"dtype": "float16", "max_batch_total_tokens": 64}, {}, {}),
        ({"dtype": "float16"}, {"sequence_length": 4096}, {"max_total_tokens": 512}),
    ],
)
def test_its_settings_give_way_to_the_users_and_to_the_context(folder, settings, changes, expected):
    checkpoint = inspected(export(folder, **changes), **settings)
    assert checkpoint.defaults == {"max_batch_size": 3, **expected}
    assert checkpoint.dtype == (settings | expected)["dtype"]


def test_it_says_that_it_must_compile_again_before_it_looks_for_the_weights(folder, caplog):
    caplog.set_level(logging.INFO, "shardline_shard")
    with pytest.raises(Refusal, match=r"needs its checkpoint_id\. \./gone is neither a folder"):
        inspected(export(folder, checkpoint_id="./gone"), device="neuron")
    assert "(neuronx-cc 2.14.227.0)" in caplog.text
    assert "must compile again" in caplog.text


def test_an_export_whose_weights_were_split_for_the_library_is_refused(folder):
    (export(folder) / "checkpoint/model.safetensors").unlink()
    (folder / "checkpoint/pytorch_model.bin").mkdir()
    with pytest.raises(Refusal, match="no whole weights in checkpoint/, and no checkpoint_id"):
        inspected(folder)


def test_a_damaged_export_is_refused_by_its_field(folder):
    with pytest.raises(Refusal, match=r"config\.json: .*batch_size"):
        inspected(export(folder, batch_size="many"))


@pytest.mark.slow
def test_from_the_hub_its_weights_are_fetched_and_its_graphs_are_not(folder, tmp_path):
    with Hub({"team/export": {"main": export(folder, newer=True)}}) as hub:
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN": "",
        }
        with Shard("team/export", env=env) as shard:
            shard.ready().wait_for_log("up to 128 tokens a request")
        assert not [call for call in hub.calls if call.endswith((".neff", ".pt"))]
    with Process("check", "team/export", env=env | {"HF_HUB_OFFLINE": "1"}) as process:
        assert process.wait_for_exit() == 0
