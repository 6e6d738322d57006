"""The trial, on the stand-in, in an environment that has only what the trial may count on."""

import os
import re
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.trial import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Links to torch, Triton, transformers and what they require, and nothing else."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted = ["torch", "triton", "transformers"]
    for name in wanted:
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            if each.name not in wanted and (not each.marker or each.marker.evaluate({"extra": ""})):
                wanted.append(each.name)
    return folder / "bin" / "python"


def trial(python, folder, arguments=""):
    """The exit status, the report, and each check's outcome."""
    path = folder / "report.txt"
    command = ["make", "trial", f"PYTHON={python}", f"ARGS=--report {path} {arguments}"]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"})
    report = path.read_text()
    outcomes = re.findall(r"^(ok|[A-Z][A-Z ]+?) +([a-z].*) \([\d.]+ s\)$", report, re.MULTILINE)
    return status.returncode, report, {name: outcome for outcome, name in outcomes}


def test_it_passes_with_nothing_installed_and_says_that_it_had_no_gpu(python, tmp_path):
    status, report, outcomes = trial(python, tmp_path)
    assert (status, set(outcomes.values())) == (0, {"ok"})
    assert "NO GPU" in report
    assert "taken from tests/trial/spares: msgspec, psutil" in report
    for words in ("int8 product", "norm of", "rope and attention", "gives transformers' tokens"):
        assert any(words in name for name in outcomes)
    for words in ("grouped product", "convolution", "delta rule", "of hybrid", "of experts"):
        assert any(words in name for name in outcomes)
    assert re.search(r"graphs for batches of .*, verified: against transformers", report)
    assert re.search(r"Decode, .*% of the bandwidth\n.*Prefill, .*% of the arithmetic", report)


def test_it_goes_on_past_a_fatal_error_a_crash_and_a_hang(python, tmp_path):
    parts = "tests.trial.no_such_part tests.trial.planted"
    status, report, outcomes = trial(python, tmp_path, f"--check-seconds 10 {parts}")
    assert status != 0
    assert outcomes == {
        "starting": "CRASHED",
        "its checks": "NOT RUN",
        "a fault that nobody waits for": "FAILED",
        "after the fault": "ok",
        "a crash": "CRASHED",
        "a hang": "TIMEOUT",
        "after the hang": "ok",
    }
    for cause in ("No module named", "illegal memory access", "status -9", "So far", "in hang"):
        assert cause in report


def test_it_ends_on_time_and_counts_what_it_left_out_as_a_failure(python, tmp_path):
    status, _, outcomes = trial(python, tmp_path, "--seconds 0.2 kernels")
    assert status != 0
    assert outcomes == {"starting": "TIMEOUT", "its checks": "NOT RUN"}
