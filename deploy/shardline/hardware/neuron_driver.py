"""Say at once when the Neuron runtime, which an image brings, does not suit the host's driver."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shardline_shard.base.errors import Refusal

log = logging.getLogger(__name__)

DRIVER_VERSION = "sys/module/neuron/version"
RUNTIME_FOLDER = "/opt/aws/neuron/lib"
RUNTIME_LINK = "libnrt.so.1"  # to a file whose name ends with the full version
SAGEMAKER_HOST = "al2-ami-sagemaker-inference-neuron-2"
FROM_BASE = "(for an image, the build argument NEURON_BASE)"


def check_neuron_driver(device: str, root: Path, environment: Mapping[str, str]) -> None:
    """Refuses the two mismatches that AWS's release notes state.

    The notes do not say whether later releases mended them, so those get a warning.
    """
    driver_name, runtime_name = _driver(root), _runtime(root, environment)
    if not (driver := _release(driver_name)) or not (runtime := _release(runtime_name)):
        return
    if driver >= (2, 29) and runtime < (2, 33):
        is_certain = driver == (2, 29)
        way_out = "Give the host driver 2.28 or earlier, or use "
        way_out += "the `neuron` image with " * (device == "neuron-legacy")
        way_out += f"the runtime of SDK 2.31 {FROM_BASE}."
    elif driver <= (2, 26) and runtime >= (2, 32):
        is_certain = runtime == (2, 32)
        way_out = (
            "Give the host the driver of the runtime's own SDK, or use the runtime of SDK 2.29 or "
            f"earlier {FROM_BASE}."
        )
    elif driver < (2, 19):
        is_certain = False
        way_out = f"Upgrade the driver. On SageMaker, set InferenceAmiVersion to {SAGEMAKER_HOST}."
    else:
        return
    fault = (
        f"The Neuron runtime {runtime_name} {'does' if is_certain else 'may'} not work with this "
        f"host's driver {driver_name}. {way_out}"
    )
    if is_certain:
        raise Refusal(fault)
    log.warning("%s", fault)


def _driver(root: Path) -> str:
    try:
        return (root / DRIVER_VERSION).read_text().strip()
    except OSError:
        return ""


def _runtime(root: Path, environment: Mapping[str, str]) -> str:
    for folder in *filter(None, environment.get("LD_LIBRARY_PATH", "").split(":")), RUNTIME_FOLDER:
        with suppress(OSError):
            library = (root / folder.lstrip("/") / RUNTIME_LINK).resolve(strict=True)
            return library.name.removeprefix("libnrt.so.")
    return ""


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()
