"""Random packed matrices of every kind, and the values that they stand for."""

import torch

from shardline_shard.ops import rounding
from shardline_shard.ops.codes import Codes
from shardline_shard.ops.packing import INT8, TABLES, WHOLE_ROW, Packing

PACKINGS = {
    "awq": Packing("int4", 32, "float16", has_zeros=True),
    "act-order": Packing("int4", 32, "float16", has_zeros=True, listed=7),
    "int4": Packing("int4", 128, "bfloat16"),
    "nf4": Packing("nf4", 64, "float32"),
    "fp4": Packing("fp4", 128, "float32", has_gains=True, listed=3),
    "nvfp4": Packing("e2m1", 16, "bfloat16", has_gains=True),
    "gptq8": Packing("int8", 32, "float32", has_zeros=True),
    "fp8": Packing("e4m3", WHOLE_ROW, "bfloat16"),
    "cut fp8": Packing("e4m3", 128, "float32", listed=2),
}


def as_int8(rows):
    return rounding.rounded(rows).widen(INT8.kind, INT8.group)


def random_codes(packing, outputs, inputs):
    """Every code turns up. The values are worked out here, with none of the product's code."""
    count = packing.num_groups(inputs)
    low, high = (0, 16) if packing.bits == 4 else (-128, 128)
    values = torch.randint(low, high, (outputs, inputs), dtype=torch.int8)
    if packing.kind == "e4m3":
        values[values & 127 == 127] = 1  # NaN is refused as it loads
        weight = values.view(torch.float8_e4m3fn).double()
    else:
        weight = torch.tensor(TABLES[packing.kind])[values.long()] if high == 16 else values
    largest = {"int4": 8, "e2m1": 6, "int8": 128, "e4m3": 200}.get(packing.kind, 1)
    scales = (0.2 + torch.rand(outputs, count)) / largest / inputs**0.5
    scales = scales.to(getattr(torch, packing.scale_dtype))
    zeros = torch.randint(-largest, largest, scales.shape).float() if packing.has_zeros else None
    gains = 0.5 + torch.rand(outputs, 1) if packing.has_gains else None
    listed = torch.randint(count, (inputs,), dtype=torch.int32) if packing.listed else None
    groups = torch.arange(inputs) // packing.group if listed is None else listed
    weight = (weight.double() - (0 if zeros is None else zeros[:, groups])) * scales[:, groups]
    weight = weight if gains is None else weight * gains
    return Codes(values, scales, zeros, gains, listed), weight.float()


def compare_packed(ops, device, packing, tolerance, rows=(1, 20), shape=(37, 150), dtype=None):
    """A matrix with a bias and a stack without, each given in uneven parts."""
    (outputs, inputs), dtype = shape, dtype or torch.float32
    (first, weight), (second, other) = (random_codes(packing, *shape) for _ in "ab")
    parts, bias = [first.map(lambda t: t[:5]), first.map(lambda t: t[5:])], torch.randn(outputs)
    matrix = ops.matrix(parts, shape, bias, packing=packing)
    stack = ops.matrix([*parts, second], (2 * outputs, inputs), None, stacked=2, packing=packing)

    def assert_close(got, expected, tolerance=tolerance):
        torch.testing.assert_close(got.cpu().float(), expected, atol=tolerance, rtol=tolerance)

    assert_close(ops.embed(matrix, torch.arange(outputs).flip(0)), weight.flip(0), tolerance / 20)
    for count in rows:
        x = torch.randn(count, inputs).to(dtype).float()
        assert_close(ops.linear(x.to(device), matrix), x @ weight.T + bias)
        chosen = torch.randint(-1, 2, (count, 2), dtype=torch.int32)
        each = torch.stack([x @ weight.T, x @ other.T, torch.zeros(count, outputs)], dim=1)
        expected = each[torch.arange(count)[:, None], chosen].flatten(0, 1)
        assert_close(ops.grouped_linear(x.to(device), stack, chosen.to(device)), expected)
    return matrix
