"""Narrow a host's accelerators to those that the vendors' variables leave visible."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardline.arguments import UsageError
from shardline.hardware.discovery import Hardware

UUID = r"(GPU|MIG)-[\w/-]+"


@dataclass(frozen=True)
class Visible:
    hardware: Hardware
    ids: tuple[str, ...]  # as the vendor's variable names them
    source: str = ""  # the variable that chose them

    def __str__(self) -> str:
        return self.hardware.describe(len(self.ids)) + f", by {self.source}" * bool(self.source)


def visible(hardware: Hardware, environment: Mapping[str, str]) -> Visible:
    narrow = {"neuron": _neuron, "tpu": _tpu, "cuda": _cuda, "xpu": _xpu}[hardware.kind]
    stated = {name: text.strip().strip("\"'") for name, text in environment.items()}
    return narrow(hardware, stated) or Visible(hardware, _first(hardware.count))


def _neuron(hardware: Hardware, stated: Mapping[str, str]) -> Visible | None:
    if text := stated.get(name := "NEURON_RT_VISIBLE_CORES"):
        cores: list[int] = []
        for entry in _entries(name, text, r"\d{1,4}(-\d{1,4})?", "a core or a range, such as 0-7"):
            first, _, last = entry.partition("-")
            cores += range(int(first), int(last or first) + 1)
        if not cores or cores != list(range(cores[0], cores[0] + len(cores))):
            raise UsageError(f"{name} is {text!r}, but must be consecutive cores, such as 0-7.")
        return _present(hardware, tuple(map(str, cores)), name)
    if text := stated.get(name := "NEURON_RT_NUM_CORES"):
        if not (text.isdecimal() and 1 <= int(text) <= hardware.count):
            raise UsageError(f"{name} is {text!r}, but must be from 1 to the host's {hardware}.")
        return Visible(hardware, _first(int(text)), name)
    return None


def _tpu(hardware: Hardware, stated: Mapping[str, str]) -> Visible | None:
    for name in ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"):
        if text := stated.get(name):
            return _present(hardware, _entries(name, text, r"\d+", "chips, such as 0,1"), name)
    return None


def _cuda(hardware: Hardware, stated: Mapping[str, str]) -> Visible | None:
    if (text := stated.get(name := "CUDA_VISIBLE_DEVICES")) not in (None, "all"):
        if not text or text in ("-1", "none", "NoDevFiles"):  # the last is Slurm's
            return Visible(hardware, (), name)
        ids = _entries(name, text, rf"\d+|{UUID}", "indices or UUIDs, such as 0,1")
        return _present(hardware, ids, name)
    # This one is for the container runtime, which has hidden the other GPUs and renumbered these,
    # unless the container is privileged. Its other values, such as "all", name no GPU.
    text = stated.get(name := "NVIDIA_VISIBLE_DEVICES", "")
    ids = tuple(entry.strip() for entry in text.split(","))
    if all(re.fullmatch(UUID, entry) for entry in ids):
        return Visible(hardware, ids, name)
    if all(map(str.isdecimal, ids)) and len(ids) < hardware.count:
        return _present(hardware, ids, name)
    return None


def _xpu(hardware: Hardware, stated: Mapping[str, str]) -> Visible | None:
    if text := stated.get(name := "ZE_AFFINITY_MASK"):
        # A card's tiles count as devices, so an index may pass the number of cards.
        return Visible(hardware, _entries(name, text, r"\d+(\.\d+)?", "devices, such as 0,1"), name)
    return None


def _first(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _entries(name: str, text: str, pattern: str, expected: str) -> tuple[str, ...]:
    entries = tuple(entry.strip() for entry in text.rstrip(",").split(","))
    if not all(re.fullmatch(pattern, entry) for entry in entries):
        raise UsageError(f"{name} is {text!r}, but must be {expected}.")
    if len(set(entries)) < len(entries):
        raise UsageError(f"{name} is {text!r}, which names a device twice. Name each once.")
    return entries


def _present(hardware: Hardware, ids: tuple[str, ...], name: str) -> Visible:
    if absent := [each for each in ids if each.isdecimal() and int(each) >= hardware.count]:
        raise UsageError(
            f"{name} names device {absent[0]}, but there are only {hardware}, numbered from 0. "
            "Mend it, or unset it."
        )
    return Visible(hardware, ids, name)
