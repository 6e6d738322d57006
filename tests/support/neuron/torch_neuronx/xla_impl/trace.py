"""The tracer, on a host that has room for one copy of the weights and state, and no more."""

import io
import os
import pickle
import re
import sys
import warnings
import weakref
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import neuronxcc
import torch
import torch_xla
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_neuronx.runtime import signature
from torch_neuronx.utils import get_platform_target

UNSUPPORTED = re.compile(r"sort|topk|unique|nonzero|_local_scalar_dense")
TOO_WIDE = (torch.int64, torch.float64, torch.complex64, torch.complex128)
WIDENS_ITS_NUMBER = re.compile(r"aten\.(masked_fill|eq|ne|lt|le|gt|ge)_?\.Scalar")
on_xla = weakref.WeakSet()  # the modules whose parameters are there


class CompilerRules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.group_size, self.used = 1, set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import it, and that takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if UNSUPPORTED.search(str(op)):
            raise RuntimeError(f"neuronx-cc does not support {op}")
        if WIDENS_ITS_NUMBER.match(str(op)) and isinstance(args[-1], float):
            raise RuntimeError(f"torch-xla lowers the number in {op} as float64")
        if "all_reduce" in str(op):
            self.group_size = args[1]
        self.used |= set(map(id, tree_leaves(args)))
        result = op(*args, **(kwargs or {}))
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if each.dtype in TOO_WIDE:
                raise RuntimeError(f"{op} computes in 64 bits")
            if each.ndim and each.isinf().any():
                raise RuntimeError(f"{op} makes an infinity, which a transpose would turn to NaN")
        return result


def generate_hlo(
    func,
    example_inputs,
    input_output_aliases=None,
    inline_weights_to_neff=True,
    return_weights=True,
    cpu_backend=False,
    preserve_parameters=True,
):
    assert not inline_weights_to_neff, "the weights would be compiled into the graph"
    assert cpu_backend, "XLA would open the NeuronCore that a rank holds"
    assert "NEURON_PJRT_PROCESSES_NUM_DEVICES" not in os.environ, "XLA would wait for other ranks"
    named = dict(func.named_parameters())
    names = {parameter: name for name, parameter in named.items()}
    states = [names[parameter] for parameter in input_output_aliases]
    # The real one looks for each alias by its values first, at 30 ms for two equal KV tensors.
    if any(torch.equal(*pair) for pair in combinations(input_output_aliases, 2)):
        raise TimeoutError("Comparing every pair of a large model's states would take hours")
    held = {name: _harmless(each) for name, each in named.items()}
    _require_one_copy(func, held, return_weights or preserve_parameters)

    def call(parameters, inputs):
        with _reparametrize_module(func, parameters):
            return func(*inputs)

    with CompilerRules() as rules:
        results = call(held, example_inputs)
    aliases = [*input_output_aliases.values()]
    if aliases != list(range(len(results) - len(aliases), len(results))):
        raise RuntimeError("Aliased results must come last, in the order of their parameters")
    if signature(results[i] for i in aliases) != signature(held[name] for name in states):
        raise RuntimeError("An aliased result must have its parameter's shape and type")

    # The weights that the graph uses, in an order of the tracer's own.
    weights = [
        n for n in sorted(held, reverse=True) if n not in states and id(held[n]) in rules.used
    ]
    order, count = [*states, *weights], len(example_inputs)
    examples = (*example_inputs, *(held[name] for name in order))

    def flat(*tensors):
        return call(held | dict(zip(order, tensors[count:], strict=True)), tensors[:count])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.trace(flat, examples, check_trace=False), code := io.BytesIO())
    pairs = {index: count + at for at, index in enumerate(aliases)}
    interface = pickle.dumps((signature(examples), pairs, rules.group_size))
    return SimpleNamespace(
        hlo_module=SimpleNamespace(SerializeToString=code.getvalue),
        metaneff=SimpleNamespace(
            SerializeToString=lambda: interface,
            input_tensors=[SimpleNamespace(shape=[*each.shape]) for each in examples],
            output_aliases_to=pairs,
        ),
        weight_name_to_idx={name.replace(".", "->"): count + order.index(name) for name in weights},
    )


def _harmless(like):
    """Values that no dtype overflows on, so that any infinity is the graph's own doing."""
    return torch.full(like.shape, 0.01 if like.is_floating_point() else 1, dtype=like.dtype)


def _require_one_copy(module, held, keeps_another):
    fetched = torch_xla._XLAC.lowering.LoweringContext(held.values()).parameter_id_tensor_mapping()
    assert signature(fetched.values()) == signature([*held.values(), torch_xla.SCALAR])
    assert fetched[len(held)] == torch_xla.SCALAR, "a scalar's value goes into the graph"
    room = sum(each.untyped_storage().nbytes() for each in fetched.values())
    if on_xla or keeps_another or room > 8 * len(fetched):
        raise MemoryError("The host holds a second copy of the weights")
    on_xla.add(module)


def get_compile_command(filename, neff_filename, compiler_args):
    driver = Path(neuronxcc.__file__).with_name("driver.py")
    target = get_platform_target(compiler_args=compiler_args)
    own = ["--framework", "XLA", "--target", target, "--output", neff_filename]
    return [sys.executable, "-I", "-S", str(driver), "compile", filename, *own, *compiler_args]
