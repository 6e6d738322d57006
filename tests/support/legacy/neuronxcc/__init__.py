"""A stand-in for the Neuron compiler. A graph is its description and a checksum."""

import hashlib

__version__ = "2.16.0+standin"


def compile_graph(description):
    return hashlib.sha256(description).digest() + description


def require_intact(graph):
    if graph != compile_graph(graph[32:]):
        raise RuntimeError("Could not load the model: the NEFF is not valid")
