"""A stand-in for the Neuron compiler. A graph is its description and a checksum."""

import hashlib
import os
import time
from pathlib import Path

__version__ = "2.16.0+standin"


def compile_graph(description):
    """Through libneuronxla's cache, which must be writable. With STAND_IN_GATE, it waits for that
    file once it has its first graph."""
    cache = os.environ.get("NEURON_COMPILE_CACHE_URL")
    assert cache, "the default is under /var/tmp, which a container may not write to"
    folder = Path(cache, f"neuronxcc-{__version__}", hashlib.sha256(description).hexdigest())
    Path("log-neuron-cc.txt").write_text("compiling")
    if (gate := os.environ.get("STAND_IN_GATE")) and [*folder.parent.glob("*/model.neff")]:
        for _ in range(6000):
            if Path(gate).exists():
                break
            time.sleep(0.05)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.neff").write_bytes(graph := _sealed(description))
    return graph


def _sealed(description):
    return hashlib.sha256(description).digest() + description


def require_intact(graph):
    if graph != _sealed(graph[32:]):
        raise RuntimeError("Could not load the model: the NEFF is not valid")
