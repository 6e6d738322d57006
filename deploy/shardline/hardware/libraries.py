"""Choose the --device that the installed libraries can run, without importing any of them."""

import re
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from shardline.hardware.discovery import Hardware
from shardline.hardware.neuron_driver import check_neuron_driver
from shardline_shard.base.errors import Refusal

# PyPI's packages of these names are placeholders, which install but cannot be imported.
FIRST_REAL = {"torch-neuronx": (1, 1), "transformers-neuronx": (0, 2)}
CURRENT_TORCH_NEURONX = (2, 9)
FROM_AWS = "with AWS's Neuron index as --extra-index-url"
REMEDIES = {
    "neuron": f"Install Shardline's `neuron` extra, {FROM_AWS}",
    "neuron-legacy": f"Install Shardline's `neuron-legacy` extra, {FROM_AWS}",
    "tpu": "Install Shardline's `tpu` extra",
    "cuda": "Install a CUDA build of torch",
    "xpu": "Install an XPU build of torch",
}


def choose_device(
    hardware: Hardware, asked: str, root: Path, environment: Mapping[str, str]
) -> str:
    """Refuses hardware that nothing can drive."""
    choices = [hardware.kind if asked == "auto" else asked]
    if asked == "auto" and hardware.kind == "neuron":
        # AWS's older images have both, and a torch-neuronx that is older than the extra's.
        is_old = FIRST_REAL["torch-neuronx"] <= _release("torch-neuronx") < CURRENT_TORCH_NEURONX
        choices.insert(0 if is_old else 1, "neuron-legacy")
    faults = {device: _fault(device, root, environment) for device in choices}
    if usable := [device for device, fault in faults.items() if fault is None]:
        if hardware.kind == "neuron":
            check_neuron_driver(usable[0], root, environment)
        return usable[0]
    raise Refusal(
        f"This host has {hardware}, but {faults[choices[0]]}. {REMEDIES[choices[0]]}, or give "
        "--device cpu."
    )


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _fault(device: str, root: Path, environment: Mapping[str, str]) -> str | None:
    if device in ("cuda", "xpu"):
        return _torch_fault(device, root)
    packages = {
        "neuron": ["torch-neuronx"],
        "neuron-legacy": ["transformers-neuronx"],
        "tpu": ["torch-xla", *["libtpu"] * ("TPU_LIBRARY_PATH" not in environment)],
    }
    for package in packages[device]:
        release = _release(package)
        if not release and find_spec(package.replace("-", "_")) is None:
            return f"{package} is not installed"
        if release and release < FIRST_REAL.get(package, ()):
            return f"{package} {installed_version(package)} is only PyPI's placeholder"
    return None


def _torch_fault(device: str, root: Path) -> str | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return "torch is not installed"
    file = root / Path(spec.origin).with_name("version.py").relative_to("/")
    if file.exists() and re.search(rf"^{device}\b.*= None$", file.read_text(), re.MULTILINE):
        return f"torch {installed_version('torch')} was built without {device.upper()}"
    return None


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", installed_version(package) or "")[:2]))
