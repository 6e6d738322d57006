"""torch's own kernels for prompts, where they are made for this very GPU.

The self-check's prompts are too short to reach them, so each is tried here before it is used.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

log = logging.getLogger(__name__)


def flash_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Each is [tokens, heads, dim], and the queries are of the last tokens.

    This is the call behind `causal_lower_right`, which would import Dynamo.
    """
    q, k, v = (x[None].transpose(1, 2) for x in (query, keys, values))
    out: Tensor = torch._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)[0]
    return out[0].transpose(0, 1)


def grouped_product(x: Tensor, matrices: Tensor, entries: Tensor) -> Tensor:
    """Each row by the matrix that `entries` names, which ascend. A negative one gives zeros."""
    numbers = torch.arange(len(matrices), dtype=entries.dtype, device=x.device)
    ends = torch.searchsorted(entries, numbers, right=True, out_int32=True)
    return F.grouped_mm(x, matrices.mT, offs=ends).masked_fill_(entries[:, None] < 0, 0)


def has_sound_attention(dtype: torch.dtype, device: torch.device) -> bool:
    query, keys, values = (_waves(n, heads, 64).to(dtype) for n, heads in ((5, 4), (9, 2), (9, 2)))
    values = values.flip(2)
    scores = torch.einsum("thd,chd->htc", query.float(), keys.float().repeat_interleave(2, 1)) / 8
    weights = scores.masked_fill(torch.ones(5, 9).triu(5) > 0, -torch.inf).softmax(2)
    expected = torch.einsum("htc,chd->thd", weights, values.float().repeat_interleave(2, 1))
    given = query.to(device), keys.to(device), values.to(device)
    return _agrees("fused attention", partial(flash_attention, *given, 1 / 8), expected)


def has_sound_products(dtype: torch.dtype, device: torch.device) -> bool:
    x, matrices = _waves(7, 64).to(dtype), (_waves(4, 72, 64) / 8).to(dtype)
    entries = torch.tensor([-1, 0, 2, 2, 2, 2, 2], dtype=torch.int32)
    expected = (matrices[entries].float() @ x.float()[..., None])[..., 0] * (entries >= 0)[:, None]
    given = [each.to(device) for each in (x, matrices, entries)]
    return _agrees("grouped product", partial(grouped_product, *given), expected)


def _waves(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel()).square().sin().view(shape)


def _agrees(name: str, compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        if torch.allclose(compute().cpu().float(), expected, atol=0.03, rtol=0.03):
            return True
        cause = "it gave a wrong result"
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
    log.warning("Long prompts do without torch's %s: %s", name, cause)
    return False
