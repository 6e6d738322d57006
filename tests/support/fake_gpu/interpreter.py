"""Make Triton's interpreter right about bfloat16, strict about addresses, and faster."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch


def mends(runtime):
    """Yields an owner, the name of its attribute, and what to put there."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    for name, method in (_bfloat16(interpreter) | _bounds(interpreter, runtime)).items():
        yield builder, name, method
    yield interpreter, "_patch_lang", _once_for_each_module(interpreter)
    # It would work out whether each sum overflows, for an assertion that it then leaves out.
    running = interpreter.interpreter_builder
    yield running, "options", replace(running.options, sanitize_overflow=False)


def _once_for_each_module(interpreter):
    """The interpreter would spend most of its time patching triton.language, again and again."""
    patched, patch_language = set(), interpreter._patch_lang

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 takes a loop's bounds in a way that NumPy 2.4 refuses.
            interpreter.tl.tensor.__index__ = lambda self: self.handle.data.item()
        return SimpleNamespace(restore=lambda: None)

    return patch_once


def _bfloat16(interpreter):
    """The interpreter multiplies bfloat16's bits as if they were integers, and never rounds."""
    tl, builder = interpreter.tl, interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def cast_impl(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        else:
            return cast(self, source, to)
        return interpreter.TensorHandle(data, to.scalar)

    def create_dot(self, a, b, *rest):
        return dot(self, cast_impl(self, a, tl.float32), cast_impl(self, b, tl.float32), *rest)

    return {"cast_impl": cast_impl, "create_dot": create_dot}


def _bounds(interpreter, runtime):
    """One load or store stays within one of the kernel's tensors. The host would let it stray."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        low, high = (int(used.min()), int(used.max())) if used.size else (None, None)
        if low is None or any(low in each and high in each for each in runtime.reachable):
            return mask
        runtime.break_down("an illegal memory access was encountered")
        return interpreter.TensorHandle(np.zeros_like(mask.data), mask.dtype)

    def create_masked_load(self, pointers, mask, *rest):
        return load(self, pointers, checked(pointers, mask), *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        return store(self, pointers, value, checked(pointers, mask), *rest)

    return {"create_masked_load": create_masked_load, "create_masked_store": create_masked_store}
