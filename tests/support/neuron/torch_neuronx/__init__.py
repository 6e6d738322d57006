"""A strict stand-in for torch-neuronx, which runs what it has traced on the CPU.

As with the real one, a graph has fixed shapes and bakes in every Python value. It refuses what the
Neuron compiler would, keeps weights and aliased state in named slots, and saves them with itself.
"""

import io
import os
import pickle
import re
import warnings
from types import SimpleNamespace

import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_neuronx import contexts, runtime
from torch_neuronx.runtime import OnCore

__version__ = "2.9.0+stand.in"

UNSUPPORTED = re.compile(r"sort|topk|unique|nonzero|_local_scalar_dense")
TOO_WIDE = (torch.int64, torch.float64, torch.complex64, torch.complex128)


class CompilerRules(TorchDispatchMode):
    group_size = 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if UNSUPPORTED.search(str(op)):
            raise RuntimeError(f"neuronx-cc does not support {op}")
        if "all_reduce" in str(op):
            self.group_size = args[1]
        result = op(*args, **(kwargs or {}))
        if any(getattr(each, "dtype", None) in TOO_WIDE for each in tree_leaves(result)):
            raise RuntimeError(f"{op} computes in 64 bits")
        return result


class Traced:
    def __init__(self, code, signature, group_size, aliases, states, weights):
        self.model = SimpleNamespace(code=code, group_size=group_size, has_collectives=False)
        self.states = SimpleNamespace(_parameters=states)
        self.weights = SimpleNamespace(_parameters=weights)
        self._signature, self._aliases = signature, aliases
        self._graph = jit_load(io.BytesIO(code))

    def __reduce__(self):
        slots = self.states._parameters, self.weights._parameters
        model = self.model
        return Traced, (model.code, self._signature, model.group_size, self._aliases, *slots)

    def __call__(self, *inputs):
        states = [*self.states._parameters.values()]
        given = [*inputs, *states, *self.weights._parameters.values()]
        if not all(isinstance(each, OnCore) for each in given):
            raise RuntimeError("A tensor is on the host, so this call would copy the whole state")
        if _signature([each.values for each in given]) != self._signature:
            raise RuntimeError("The shapes or types differ from those that were traced")
        if self.model.group_size > 1 and not self.model.has_collectives:
            raise RuntimeError("The graph has collectives, but was loaded without them")
        runtime.in_graph = True
        with torch.jit.optimized_execution(False):
            results = [*map(OnCore, self._graph(*(each.values for each in given)))]
        runtime.in_graph = False
        for state, index in zip(states, self._aliases, strict=True):
            state.values.copy_(results[index].values)
            results[index] = state
        return tuple(results)


def trace(func, example_inputs, *, input_output_aliases, compiler_args, inline_weights_to_neff):
    assert not inline_weights_to_neff, "the weights would be compiled into the graph"
    assert "--auto-cast=none" in compiler_args
    if counter := os.environ.get("STAND_IN_COMPILES"):
        with open(counter, "a") as file:  # noqa: PTH123
            file.write(".")
    # State is numbered in the order of the module's parameters, whatever the order of the aliases.
    named = dict(func.named_parameters())
    states = {n: p for n, p in named.items() if p in input_output_aliases}
    weights = {n: p for n, p in sorted(named.items()) if n not in states}
    aliases = [input_output_aliases[state] for state in states.values()]
    held, count = states | weights, len(example_inputs)

    def call(*tensors):
        parameters = dict(zip(held, tensors[count:], strict=True))
        with _reparametrize_module(func, parameters):
            return func(*tensors[:count])

    examples = tuple(t.detach().contiguous() for t in (*example_inputs, *held.values()))
    with CompilerRules() as rules:
        results = call(*examples)
    if aliases != list(range(len(results) - len(aliases), len(results))):
        raise RuntimeError("Aliased results must come last, in the order of their parameters")
    if _signature(results[i] for i in aliases) != _signature(states.values()):
        raise RuntimeError("An aliased result must have its parameter's shape and type")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jit_save(torch.jit.trace(call, examples, check_trace=False), code := io.BytesIO())
    copies = [each.clone() for each in examples[count:]]
    return Traced(
        code.getvalue(),
        _signature(examples),
        rules.group_size,
        aliases,
        {str(index): values for index, values in enumerate(copies[: len(states)])},
        {n.replace(".", "->"): v for n, v in zip(weights, copies[len(states) :], strict=True)},
    )


def _signature(tensors):
    return [(tuple(each.shape), each.dtype) for each in tensors]


def _load(path):
    assert not contexts.loads_at_once, "the graph would be loaded without its collectives"
    if not path.exists():
        raise ValueError(f"The provided filename {path} does not exist")
    try:
        return pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise RuntimeError(f"PytorchStreamReader failed: {error}") from None


jit_save, jit_load = torch.jit.save, torch.jit.load
torch.jit.save = lambda traced, path: path.write_bytes(pickle.dumps(traced))
torch.jit.load = _load
torch.Tensor.to = runtime.to
torch.classes.neuron = SimpleNamespace(Runtime=runtime.Runtime)
torch.ops.neuron._load_collectives_neuron = runtime.load_collectives
