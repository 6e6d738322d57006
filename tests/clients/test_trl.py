import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.models import save_tiny
from tests.support.processes import Http, Process

pytestmark = pytest.mark.clients


def test_asynchronous_grpo_trains_an_adapter_against_the_server(tmp_path):
    model, output = save_tiny(tmp_path / "model"), tmp_path / "run"
    flags = "--update-root", output, "--logprobs-mode", "processed_logprobs"
    offline = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    command = sys.executable, Path(__file__).with_name("grpo.py")
    with (
        Http("serve", model, *flags, self_check=True) as server,
        Process(model, server.ready().url, output, command=command, env=offline) as trainer,
    ):
        assert trainer.wait_for_exit() == 0
        assert len({*re.findall(r"status=200 .* adapter=(\S+)", server.log)}) >= 3
        assert len(server.get("/info").json()["adapters"]) == 2
        assert not re.search(r"status=(4[0-2]|5)\d", server.log)
    steps = [step for step in json.loads((output / "history.json").read_text()) if "loss" in step]
    assert len(steps) == 4
    # The trainer computes the first step's logprobs again, with the weights that made them.
    assert steps[0]["sampling/sampling_logp_difference/max"] < 1e-3
