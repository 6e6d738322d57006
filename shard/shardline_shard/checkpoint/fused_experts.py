"""Read experts that are stored together, in two tensors a layer, as if each had its own three."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardline_shard.checkpoint.entries import (
    Cut,
    Entry,
    Expert,
    Merged,
    Quantised,
    Stored,
    Tensors,
)

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj\.(weight|bias)")
_AS_STORED = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_AS_MODULE = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_ADAPTED = re.compile(r"(.*\.experts)(\.base_layer)*")


def as_module(name: str) -> str:
    """Name a fused tensor, or one of its scales, as a module's would be named."""
    if not (match := _AS_STORED.fullmatch(name)):
        return name
    return f"{match[1]}.{_AS_MODULE.get(match[2], match[2])}"


def split(tensors: Mapping[str, Entry], interleaved: bool = False) -> Tensors:
    """If they are `interleaved`, the outputs of gate and up take turns."""
    out = dict(tensors)
    for name, entry in tensors.items():
        if not (match := _FUSED.fullmatch(name)):
            continue
        pair = [tensors.get(f"{match[1]}.{each}_proj.weight") for each in ("gate_up", "up", "down")]
        shapes = [each.shape for each in pair if each and len(each.shape) == 3]
        if len(shapes) != 2 or len(entry.shape) != 2 + (match[3] == "weight"):
            continue
        # One of the two may be square, but never both, so together they show which way they lie.
        transposed = bool(pair[0]) and shapes[0][2] == 2 * shapes[1][1]
        roles = match[2].split("_")
        outputs, *inputs = entry.shape[:0:-1] if transposed else entry.shape[1:]
        if outputs % len(roles):
            continue
        shape, fused = (outputs // len(roles), *inputs), entry
        assert isinstance(fused, Stored | Quantised)
        if isinstance(fused, Quantised):
            block = fused.block[::-1] if transposed else fused.block
            fused = replace(fused, shape=(outputs, *inputs), block=block)
        del out[name]
        for place, role in enumerate(roles):
            rows = _rows_of(place, len(roles), shape[0], interleaved)
            for index in range(entry.shape[0]):
                own = Expert(fused, index, transposed, rows, shape)
                out[f"{match[1]}.{index}.{role}_proj.{match[3]}"] = own
    return out


def _rows_of(place: int, num_roles: int, outputs: int, interleaved: bool) -> range:
    if interleaved:
        return range(place, num_roles * outputs, num_roles)
    return range(place * outputs, (place + 1) * outputs)


def merge_lora(
    base: Mapping[str, Entry],
    modules: dict[str, dict[str, Stored]],
    scale_of: Callable[[Cut, str], float],
    interleaved: bool,
) -> Tensors | None:
    """Take PEFT's factors for fused experts out of `modules`, and give each expert its own.

    None if they do not fit, or if it cannot be told that they do.
    """
    found = [match for m in modules if (match := _ADAPTED.fullmatch(m))]
    merged: Tensors = {}
    is_sure = not found and any(".experts." in name for name in base)  # as for a router alone
    for match in found:
        parts = modules.pop(match[0])
        if parts.keys() != {"lora_A", "lora_B"} or any(len(p.shape) != 2 for p in parts.values()):
            return None
        if not (pairs := [*_pairs(base, match[1], parts["lora_A"], parts["lora_B"], interleaved)]):
            return None
        scale = scale_of(pairs[0][2], pairs[0][1])
        merged |= {name: Merged(base[name], down, up, scale) for name, _, down, up in pairs}
        # Factors that lay the other way round would fit a square matrix too. PEFT has turned
        # them round for all but gpt-oss, whose experts are interleaved.
        is_sure |= interleaved or parts["lora_A"].shape[1] != parts["lora_B"].shape[0]
    return merged if is_sure else None


def _pairs(
    tensors: Mapping[str, Entry], experts: str, down: Stored, up: Stored, interleaved: bool
) -> Iterator[tuple[str, str, Cut, Cut]]:
    """Each tensor that the factors change, its fused name, and its part of them.

    Only their shapes say which of the two fused tensors they belong to.
    """
    count = 0
    while f"{experts}.{count}.down_proj.weight" in tensors:
        count += 1
    if not count or up.shape[1] != down.shape[0] or down.shape[0] % count:
        return
    rank = down.shape[0] // count
    is_gated = f"{experts}.0.gate_proj.weight" in tensors
    for roles in ("gate", "up")[not is_gated :], ("down",):
        outputs, inputs = tensors[f"{experts}.0.{roles[0]}_proj.weight"].shape
        if (up.shape[0], down.shape[1]) != (len(roles) * outputs, inputs):
            continue
        for index in range(count):
            # Down has one expert's rows after another's, while up's columns take turns.
            own_down = Cut(down, range(index * rank, (index + 1) * rank), range(inputs))
            for place, role in enumerate(roles):
                rows = _rows_of(place, len(roles), outputs, interleaved)
                own_up = Cut(up, rows, range(index, rank * count, count))
                name = f"{experts}.{index}.{role}_proj.weight"
                yield name, f"{'_'.join(roles)}_proj", own_down, own_up
