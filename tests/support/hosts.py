"""Hosts with accelerators, as far as discovery can tell: files, and records of packages."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil

from shardline.hardware.instances import find_instance
from tests.support import fake_gpu

STAND_INS = Path(__file__).parent
LIBRARIES = {
    "neuron": {"torch-neuronx": "2.9.0.2.15"},
    "tpu": {"torch-xla": "2.9.0", "libtpu": "0.0.21"},
}
OLDER_NEURON_IMAGE = {"torch-neuronx": "2.5.1.2.4", "transformers-neuronx": "0.13.380"}


def fake_host(folder, name, libraries=None, path=()):
    """The variables under which Shardline finds itself on `name`.

    `name` is one that `check --instance` takes, or "2xXPU". `libraries` gives the versions that
    seem to be installed; they shadow no module, so stand-ins can go on `path`.
    """
    root, records = Path(folder) / "root", Path(folder) / "records"
    if name.endswith("xXPU"):
        kind, count, model = "xpu", int(name.removesuffix("xXPU")), ""
    else:
        kind, count, model = vars(find_instance(name).hardware).values()
    for index in range(count):
        for file, text in _files(kind, model, index).items():
            write(root / file, text)
    if kind in ("cuda", "xpu"):
        write(torch_version_file(root), f"{kind} = '1.0'\n")
    if kind == "neuron":
        install_neuron(root, driver="2.19.64.0", runtime="2.29.40.0")  # as on SageMaker
    records.mkdir(parents=True)
    for package, version in (LIBRARIES.get(kind, {}) if libraries is None else libraries).items():
        record = records / f"{package.replace('-', '_')}-{version}.dist-info" / "METADATA"
        write(record, f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    search_path = os.pathsep.join(map(str, [records, *path, *filter(None, sys.path)]))
    return {"SHARDLINE_HOST_ROOT": str(root), "PYTHONPATH": search_path}


def inferentia_host(folder, name, device="neuron"):
    """With the stand-in for the library that makes `--device auto` choose `device`."""
    if device == "neuron":
        return fake_host(folder, name, path=[STAND_INS / "neuron"])
    return fake_host(folder, name, OLDER_NEURON_IMAGE, [STAND_INS / "legacy"])


def tpu_host(folder, name):
    """It needs real torch-xla."""
    return fake_host(folder, name, {"libtpu": LIBRARIES["tpu"]["libtpu"]}, [STAND_INS / "fake_tpu"])


def gpu_host(folder, machine, count):
    variables = fake_gpu.variables(replace(machine, count=count))
    name = f"{count}xXPU" if machine.kind == "xpu" else f"{count}xA100"  # /dev names no model
    return variables | fake_host(folder, name, path=variables["PYTHONPATH"].split(os.pathsep)[:2])


def install_neuron(root, driver, runtime, folder="opt/aws/neuron/lib"):
    """As aws-neuronx-dkms and aws-neuronx-runtime-lib do."""
    write(root / "sys/module/neuron/version", f"{driver}\n")
    write(library := root / folder / f"libnrt.so.{runtime}")
    (link := library.with_name("libnrt.so.1")).unlink(missing_ok=True)
    link.symlink_to(library.name)


def torch_version_file(root):
    return Path(root, *Path(find_spec("torch").origin).with_name("version.py").parts[1:])


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def shard_environments(server):
    """What the ranks of a running `serve` were started with: a list by rank, for each replica."""
    shards = _by_number(p for p in psutil.Process(server.popen.pid).children() if _is(p, "shard"))
    return [
        [p.environ() for p in (shard, *_by_number(c for c in shard.children() if _is(c, "rank")))]
        for shard in shards
    ]


def _is(process, role):
    return process.cmdline()[-1].startswith(role)


def _by_number(processes):
    return sorted(processes, key=lambda p: int(p.cmdline()[-1].partition("-")[2] or 0))


def _files(kind, model, index):
    """Of one device. A Neuron chip has two."""
    pci = f"sys/bus/pci/devices/0000:00:{index + 4:02x}.0"
    chip = f"sys/devices/virtual/neuron_device/neuron{index // 2}"
    return {
        "neuron": {
            f"dev/neuron{index // 2}": "",
            f"{chip}/core_count": "2\n",
            f"{chip}/info/architecture/device_name": "Inferentia2\n"
            if model == "inf2"
            else "Trainium1\n",
        },
        "tpu": {
            f"dev/vfio/{index}": "",
            "dev/vfio/vfio": "",
            f"{pci}/vendor": "0x1ae0\n",
            f"{pci}/device": "0x0063\n" if model == "v5e" else "0x006f\n",
        },
        "cuda": {f"dev/nvidia{index}": "", "dev/nvidiactl": "", f"{pci}/vendor": "0x10de\n"},
        "xpu": {
            f"dev/dri/renderD{128 + index}": "",
            f"sys/class/drm/renderD{128 + index}/device/vendor": "0x8086\n",
        },
    }[kind]
