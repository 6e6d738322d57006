"""Use the stand-in for transformers-neuronx, in this process or in another."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.startup.assembly import load_model
from tests.support.tools import ROOT

STAND_IN = str(ROOT / "tests/support/legacy")
PACKAGES = ("transformers_neuronx", "neuronxcc")


def environment():
    return {"PYTHONPATH": os.pathsep.join(filter(None, [STAND_IN, os.environ.get("PYTHONPATH")]))}


@contextmanager
def installed(folder=STAND_IN):
    """The packages of `folder` can be imported only within this."""

    def forget():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in PACKAGES}

    hidden = forget()
    try:
        with patch.object(sys, "path", [str(folder), *sys.path]):
            yield
    finally:
        forget()
        sys.modules.update(hidden)


def library():
    return import_module("transformers_neuronx")


def start(model, cache_dir, phases=None, **settings):
    """A loaded model. `phases` is given each phase that it enters, with its detail."""
    defaults = {"skip_self_check": True, "max_total_tokens": 64, "max_batch_size": 4}
    config = ShardConfig(
        str(model), device="neuron-legacy", cache_dir=str(cache_dir), **defaults | settings
    )
    phases = {} if phases is None else phases
    return load_model(config, phases.__setitem__, Group())
