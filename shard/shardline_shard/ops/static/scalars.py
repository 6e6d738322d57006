"""Keep Python's numbers from bringing 64 bits into a graph.

torch-xla gives a number its tensor's type in arithmetic. In a fill or a comparison it lowers the
number as 64 bits, and widens the whole tensor to match. The Neuron compiler has no float64.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
WIDENING = {"masked_fill", *COMPARISONS, *(f"__{name}__" for name in COMPARISONS)}


class TypedScalars(TorchFunctionMode):
    """A mode, since the decoder and the plain ops are shared with devices that take any number."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.isinf:
            return args[0].abs() == args[0].new_full((), torch.inf)
        if func.__name__ in WIDENING and _is_number_for(args[-1], args[0]):
            args = *args[:-1], args[0].new_full((), args[-1])
        return func(*args, **kwargs or {})


def _is_number_for(value: object, tensor: Tensor) -> bool:
    """A fraction would be cut short by a tensor of integers."""
    return isinstance(value, (int, float) if tensor.is_floating_point() else int)
