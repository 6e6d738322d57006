"""Find what tests/install_tools.sh has installed."""

import importlib
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]


def grpcurl():
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/conda/bin")])
    return shutil.which("grpcurl", path=path) or _missing("grpcurl")


def simde_include_folder():
    folders = (Path("/usr/include"), ROOT / ".tools/usr/include")
    return next((f for f in folders if (f / "simde").is_dir()), None) or _missing("SIMDe")


def packer(module):
    """A module of a quantiser's library, less the packages above it, which fail to load."""
    parts = module.split(".")
    if not (ROOT / ".tools/python" / parts[0]).is_dir():
        _missing(parts[0])
    sys.path.append(str(ROOT / ".tools/python"))  # for ModelOpt's data
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(name := ".".join(parts[:depth]), ModuleType(name))
        package.__version__ = "0"
        package.__path__ = [str(ROOT.joinpath(".tools/python", *parts[:depth]))]
    return importlib.import_module(module)


def _missing(tool):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")


def deploy_tool(name):
    """One that `make test-deploy` installs."""
    folders = (ROOT / ".tools/deploy/bin", ROOT / ".tools/usr/bin", Path(sys.executable).parent)
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    return shutil.which(name, path=path) or _missing(name)
