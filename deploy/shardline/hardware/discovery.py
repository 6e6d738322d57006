"""Find a host's accelerators in /dev and /sys, asking no library and no metadata server."""

import re
from dataclasses import dataclass
from pathlib import Path

from shardline_shard.base.errors import Refusal

NVIDIA, INTEL, GOOGLE = "0x10de", "0x8086", "0x1ae0"  # PCI vendors
TPU_MODELS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
TWO_DEVICE_TPUS = ("v3", "7x")
NEURON_MODELS = {"Inferentia2": "inf2", "Trainium1": "trn1"}
CORES_PER_NEURON_CHIP = 2
INTEGRATED_GPU_ADDRESS = "0000:00:02.0"
NOUNS = {"neuron": "NeuronCore", "tpu": "TPU chip", "cuda": "NVIDIA GPU", "xpu": "Intel GPU"}


@dataclass(frozen=True)
class Hardware:
    """A host's accelerators of one kind."""

    kind: str  # a key of NOUNS
    count: int  # 0 if the host has some, but this process has no device files for them
    model: str = ""  # where it matters, and is known

    def __str__(self) -> str:
        return self.describe(self.count)

    def describe(self, count: int) -> str:
        model = f" ({self.model})" if self.model else ""
        return f"{count} {NOUNS[self.kind]}{'s' * (count != 1)}{model}"


def kind_of(device: str) -> str:
    """The hardware that a --device runs on."""
    return device.removesuffix("-legacy")


def discover(root: Path, kinds: tuple[str, ...] = tuple(NOUNS)) -> list[Hardware]:
    """A container sees the whole host in /sys, but only its own devices in /dev."""
    finders = {"neuron": _neuron, "tpu": _tpu, "cuda": _cuda, "xpu": _xpu}
    return [found for kind in kinds if (found := finders[kind](root))]


def _neuron(root: Path) -> Hardware | None:
    chips = _numbered(root / "dev", "neuron")
    entries = _numbered(root / "sys/devices/virtual/neuron_device", "neuron")
    name = _read(entries[0] / "info/architecture/device_name") if entries else ""
    cores = _read(entries[0] / "core_count") if entries else ""
    if chips and cores not in ("", str(CORES_PER_NEURON_CHIP)):
        raise _unsupported(f"{name or 'Neuron'} chips of {cores} cores", "inf2 and trn1")
    count = len(chips) * CORES_PER_NEURON_CHIP
    return Hardware("neuron", count, NEURON_MODELS.get(name, "")) if chips or entries else None


def _tpu(root: Path) -> Hardware | None:
    ids = (_read(entry / "device") for entry in _pci_entries(root, GOOGLE))
    if not (models := [TPU_MODELS[each] for each in ids if each in TPU_MODELS]):
        return None
    files = _numbered(root / "dev", "accel") or _numbered(root / "dev/vfio", "")
    if files and models[0] in TWO_DEVICE_TPUS:
        raise _unsupported(f"TPU {models[0]} chips", "v4, v5e, v5p and v6e")
    return Hardware("tpu", min(len(files), len(models)), models[0])


def _cuda(root: Path) -> Hardware | None:
    if files := _numbered(root / "dev", "nvidia"):
        return Hardware("cuda", len(files))
    if (root / "dev/dxg").exists() and (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return Hardware("cuda", 1)  # WSL has one file, however many GPUs there are
    return Hardware("cuda", 0) if _pci_entries(root, NVIDIA) else None


def _xpu(root: Path) -> Hardware | None:
    """Most Intel hosts have an integrated GPU, which nobody expects a server to take."""
    files = _numbered(root / "dev/dri", "renderD")
    cards = (root / "sys/class/drm" / file.name / "device" for file in files)
    count = sum(
        _read(card / "vendor") == INTEL and card.resolve().name != INTEGRATED_GPU_ADDRESS
        for card in cards
    )
    return Hardware("xpu", count) if count else None


def _unsupported(found: str, supported: str) -> Refusal:
    return Refusal(
        f"This host has {found}, but Shardline runs on {supported}. Use one of those, or give "
        "--device cpu."
    )


def _pci_entries(root: Path, vendor: str) -> list[Path]:
    files = (root / "sys/bus/pci/devices").glob("*/vendor")
    return [file.parent for file in files if _read(file) == vendor]


def _numbered(folder: Path, stem: str) -> list[Path]:
    return sorted(p for p in folder.glob(f"{stem}*") if re.fullmatch(rf"{stem}\d+", p.name))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
