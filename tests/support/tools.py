"""Find what tests/install_tools.sh has installed."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def grpcurl():
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/conda/bin")])
    return shutil.which("grpcurl", path=path) or _missing("grpcurl")


def simde_include_folder():
    folders = (Path("/usr/include"), ROOT / ".tools/usr/include")
    return next((f for f in folders if (f / "simde").is_dir()), None) or _missing("SIMDe")


def _missing(tool):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")
