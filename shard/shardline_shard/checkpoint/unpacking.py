"""Read rows of a quantised matrix as codes, from whichever layout stores them."""

import json
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.checkpoint.entries import Quantised, Stored
from shardline_shard.ops.codes import Codes, from_nibbles

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbouring outputs is kept

Load = Callable[[Stored], Tensor]


def unpack(entry: Quantised, start: int, end: int, load: Load) -> Codes:
    """The scales and zeros are float32. A misfit raises LookupError, RuntimeError or ValueError."""
    if entry.layout == "bitsandbytes":
        return _bitsandbytes(entry, start, end, load)
    (outputs, inputs), bits = entry.shape, entry.bits
    codes, scales = load(entry.origin), load(entry.scales)
    zeros, middle = load(entry.zeros) if entry.zeros else None, 2 ** (bits - 1)

    # Bring the wanted codes to [rows, inputs], and all the scales and zeros to [blocks, groups].
    # Whole numbers were shifted up by `middle` to pack them.
    if entry.layout == "plain":
        codes = codes[start:end]
    elif entry.layout == "nibbles":
        codes = from_nibbles(codes[start:end].flatten(1))
    elif entry.layout == "packed":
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
        codes, zeros = codes - middle, zeros - middle

    def by_row(values: Tensor) -> Tensor:
        first, blocks = start // entry.block[0], torch.arange(start, end) // entry.block[0]
        values = values.reshape(len(values) if values.ndim else 1, -1)[first : blocks[-1] + 1]
        return values.float()[blocks - first]

    if entry.kind == "e4m3":
        codes = codes.view(torch.int8)
    elif entry.kind:
        codes = (codes + 8 * (entry.kind == "int4")).to(torch.int8)
    if codes.shape != (end - start, inputs):
        raise ValueError(f"its rows have {codes.shape[1]} codes, not {inputs}")
    scales = torch.exp2(by_row(scales) - 127) if scales.dtype == torch.uint8 else by_row(scales)
    gains = None
    if entry.gain:
        gains = (load(entry.gain).float().reshape(1, 1) ** entry.gain_power).expand(end - start, 1)
    zeros = None if zeros is None else by_row(zeros).expand_as(scales)
    return Codes(codes, scales, zeros, gains, groups_of(entry, load))


def groups_of(entry: Quantised, load: Load) -> Tensor | None:
    """None if they are in order."""
    if not entry.groups or (listed := load(entry.groups).long()).min() < 0:  # -1 is a placeholder
        return None
    return None if listed.equal(torch.arange(entry.shape[1]) // entry.block[1]) else listed


def _bitsandbytes(entry: Quantised, start: int, end: int, load: Load) -> Codes:
    """The matrix is one long row, with each byte's first code in its high half."""
    assert entry.extras
    state, inputs = json.loads(load(entry.extras.state).numpy().tobytes()), entry.shape[1]
    if tuple(state["shape"]) != entry.shape or state["blocksize"] % entry.block[1]:
        raise ValueError(f"it was {state['shape']}, and config.json implies {list(entry.shape)}")
    first, last = start * inputs, end * inputs
    pairs = load(entry.origin).flatten().view(torch.uint8)[first // 2 : (last + 1) // 2]
    codes = from_nibbles(pairs >> 4 | pairs << 4)[first % 2 :][: last - first]
    blocks = torch.arange(first, last, entry.block[1]) // state["blocksize"]
    scales = load(entry.scales)[blocks]
    if entry.extras.table and entry.extras.scales:
        outer = load(entry.extras.scales)[blocks // state["nested_blocksize"]]
        scales = load(entry.extras.table)[scales.long()] * outer + state["nested_offset"]
    return Codes(codes.view(torch.int8).view(-1, inputs), scales.float().view(end - start, -1))


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row of int32 words is one stream of bits, lowest first. Cut it into `count` numbers."""
    stream = words.contiguous().view(torch.uint8)
    if bits in (4, 8):
        return (from_nibbles(stream) if bits == 4 else stream)[:, :count].short()
    stream, first_bits = F.pad(stream, (0, 1)).int(), torch.arange(count) * bits
    pairs = (stream[:, :-1] | stream[:, 1:] << 8)[:, first_bits // 8]
    return torch.bitwise_and(pairs >> (first_bits % 8).int(), 2**bits - 1)


def _in_order(awq_columns: Tensor) -> Tensor:
    return awq_columns.reshape(len(awq_columns), -1, 8)[:, :, AWQ_PLACES].flatten(1)
