"""Widen rows of a quantised matrix to float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.checkpoint.entries import Quantised, Stored

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbouring outputs is kept


def dequantise(entry: Quantised, start: int, end: int, load: Callable[[Stored], Tensor]) -> Tensor:
    (outputs, inputs), bits = entry.shape, entry.bits
    codes, scales = load(entry.origin), load(entry.scales)
    zeros = load(entry.zeros) if entry.zeros else None

    # Bring the wanted codes to [rows, inputs], and all the scales and zeros to [blocks, groups].
    if entry.layout == "plain":
        codes = codes[start:end]
    elif entry.layout == "packed":
        middle = 2 ** (bits - 1)  # signed numbers were shifted up to pack them
        codes = _unpack(codes[start:end], bits, inputs) - middle
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits, len(scales)).T - middle
    else:
        assert zeros is not None
        scales, zeros = scales.T, _unpack(zeros, bits, outputs)
        if entry.layout == "gptq":
            codes = _unpack(codes[:, start:end].T, bits, inputs)
            zeros = ((zeros + entry.zero_offset) % 2**bits).T
        else:
            words = codes[:, start // 8 : (end + 7) // 8]
            codes = _in_order(_unpack(words, 4, 8 * words.shape[1])).T[start % 8 :][: end - start]
            zeros = _in_order(zeros).T

    blocks = torch.arange(start, end) // entry.block[0]
    groups = torch.arange(inputs) // entry.block[1]
    if entry.groups and (listed := load(entry.groups).long()).min() >= 0:  # -1 is a placeholder
        groups = listed

    def spread(values: Tensor) -> Tensor:
        return values.reshape(len(values) if values.ndim else 1, -1).float()[blocks][:, groups]

    rows = (codes.float() if zeros is None else codes.float() - spread(zeros)) * spread(scales)
    return rows / load(entry.input_divisors) if entry.input_divisors else rows


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row of int32 words is one stream of bits, lowest first. Cut it into `count` numbers."""
    stream = F.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
    first_bits = torch.arange(count) * bits
    pairs = (stream[:, :-1] | stream[:, 1:] << 8)[:, first_bits // 8]
    return torch.bitwise_and(pairs >> (first_bits % 8).int(), 2**bits - 1)


def _in_order(awq_columns: Tensor) -> Tensor:
    return awq_columns.reshape(len(awq_columns), -1, 8)[:, :, AWQ_PLACES].flatten(1)
