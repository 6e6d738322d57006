"""Make CPU tensors behave as a GPU's: they say so, take its memory, and mix with no others."""

import re
import weakref

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
UNWRITTEN = {"empty", "empty_like", "new_empty"}
INDEXING = {"__getitem__", "__setitem__"}
HOST_READS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}
SIZED_BY_VALUES = {
    "nonzero",
    "argwhere",
    "unique",
    "unique_consecutive",
    "masked_select",
    "bincount",
}
TF32_FLAGS = {
    "linear matmul __matmul__ mm bmm addmm baddbmm einsum": torch.backends.cuda.matmul,
    "conv1d": torch.backends.cudnn,
}
COARSE_SUM_FLAGS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def device_of(tensor):
    with DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", None)


def spoil(storage):
    """NaN in every float type. Of a huge cache only the start, to leave its pages untouched."""
    storage[: 2**22].fill_(255)


def _as_tf32(x):
    return (x.view(torch.int32) & -(2**13)).view(x.dtype) if x.dtype == torch.float32 else x


def _linear_in_halves(x, weight, bias=None):
    """cuBLAS splits a product with few rows along its inputs, and may add the parts in 16 bits."""
    half = x.shape[-1] // 2
    return F.linear(x[..., :half], weight[:, :half], bias) + x[..., half:] @ weight[:, half:].T


def _flash_attention(query, keys, values, *, is_causal, scale):
    """With torch's own conditions for it. Its mask is aligned to the last key."""
    assert is_causal
    assert query.dtype == keys.dtype == values.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[3] in range(8, 257, 8)
    assert all(each.stride(3) == 1 for each in (query, keys, values))
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = query.float() @ keys.float().mT * scale
    is_later = torch.ones(scores.shape[2:]).triu(scores.shape[3] - scores.shape[2] + 1) > 0
    return ((scores.masked_fill(is_later, -torch.inf).softmax(3) @ values.float()).to(query.dtype),)


class GpuTensors(TorchFunctionMode):
    """Active on a thread from when it sets its device."""

    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, function, types, args=(), kwargs=None):
        runtime, kwargs, name = self._runtime, dict(kwargs or {}), function.__name__
        inputs = tensors_in(args, kwargs)
        gpu = next(filter(None, map(device_of, inputs)), None)
        if name == "__get__" and function.__self__ is Tensor.device:
            return gpu or function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)

        if name == "pin_memory":
            assert not gpu, "only the host's memory can be pinned"
            (pinned := args[0].clone()).untyped_storage().is_locked = True
            return pinned

        target, args = kwargs.get("device"), list(args)
        is_queued = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == [True])
        if name == "to" and args[1:] and isinstance(args[1], str | torch.device):
            target = args.pop(1)
        target = CPU if name == "cpu" else target and torch.device(target)
        if target and target.type == runtime.machine.kind:
            assert target.index in (None, runtime.current.index), f"{target} is another rank's"
            target = runtime.current
        elif not gpu:
            if name == "to" and target:
                return args[0].to(
                    target, *args[1:], **{k: kwargs[k] for k in kwargs.keys() - {"device"}}
                )
            return function(*args, **kwargs)
        source = args[name == "copy_"] if is_queued else None
        if is_queued and (device_of(source) or hasattr(source.untyped_storage(), "is_locked")):
            assert not runtime.capturing or (device_of(source) and target != CPU)
        else:
            self._check(name, args, inputs, gpu, target)

        if name in ("to", "cpu") and target:
            dtype = kwargs.get("dtype") or (args[1] if args[1:] else None)
            function, args = Tensor.to, args[:1]
            kwargs = {"dtype": dtype, "copy": target != gpu}
        elif target:
            kwargs["device"] = CPU
        result = self._compute(function, args, kwargs)
        given = [each.untyped_storage() for each in inputs]
        for each in tensors_in(result) * ((target or gpu) == runtime.current):
            storage = each.untyped_storage()
            if not any(storage is other for other in given) and not device_of(each):
                self._allocate(storage, name)
        if is_queued and gpu and target == CPU:
            runtime.arriving.append((result, result.clone()))
            spoil(result.untyped_storage())
        if runtime.capturing:
            runtime.capturing.record(function, args, kwargs, result)
        return result

    def _compute(self, function, args, kwargs):
        name = function.__name__
        if any(name in names.split() and flags.allow_tf32 for names, flags in TF32_FLAGS.items()):
            args = tree_map_only(Tensor, _as_tf32, args)
        if name == "linear" and args[0].itemsize == 2:
            is_coarse = getattr(torch.backends.cuda.matmul, COARSE_SUM_FLAGS[args[0].dtype])
            function = _linear_in_halves if is_coarse else function
        if name == "_scaled_dot_product_flash_attention":
            assert self._runtime.machine.capability >= 8
            function = _flash_attention
        if name == "scaled_dot_product_attention" and args[0].itemsize == 2:
            self._runtime.plan_attention(args[0].shape, args[1].shape)
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            # The host can check an index that is a number, but not those in a tensor.
            indices = tensors_in(args[1] if name in INDEXING else args, kwargs)
            is_stray = re.search("index.* out of (range|bounds)", str(error))
            if is_stray and not all(each.is_floating_point() for each in indices):
                self._runtime.break_down("device-side assert triggered")
                self._runtime.synchronize()
            raise

    def _check(self, name, args, inputs, gpu, target):
        on_host = [each for each in inputs if each.ndim and not device_of(each)]
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {gpu} device type tensor to numpy")
        may_mix = name in ("copy_", "__set__", "_has_compatible_shallow_copy_type")
        if name in INDEXING and device_of(args[0]):
            is_sliced = not any(isinstance(i, Tensor) for i in tree_leaves(args[1]))
            may_mix = is_sliced or not any(each is args[-1] for each in on_host * (len(args) > 2))
        if gpu and on_host and not may_mix:
            raise RuntimeError(f"{name}: expected all tensors on one device, found {gpu} and cpu")
        waits = on_host or name in {*HOST_READS, *SIZED_BY_VALUES, "tensor"} or target == CPU
        if name in INDEXING:
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            waits = waits or any(isinstance(each, list) for each in indices)
            waits = waits or any(each.dtype == torch.bool for each in tensors_in(indices))
        if waits or self._runtime.has_reported_error:
            self._runtime.synchronize()

    def _allocate(self, storage, name):
        runtime, size = self._runtime, storage.nbytes()
        if runtime.used_bytes + size > runtime.limit_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes. GPU")
        storage.gpu = runtime.current
        runtime.count_bytes(size)
        weakref.finalize(storage, runtime.count_bytes, -size)
        if name in UNWRITTEN:
            spoil(storage)
        if runtime.capturing:
            runtime.capturing.own.append(storage)
