"""`--device neuron-legacy` without its library. test_deployments.py serves on its stand-in."""

import pytest

from tests.support import legacy_device
from tests.support.processes import Http, failure_of


@pytest.mark.slow
def test_a_placeholder_ends_the_server_with_the_way_out(tmp_path, tiny_model):
    (tmp_path / "transformers_neuronx.py").write_text("raise ImportError('not the real one')")
    env = {"PYTHONPATH": f"{tmp_path}:{legacy_device.environment()['PYTHONPATH']}"}
    with Http("serve", "--model-id", tiny_model, "--device", "neuron-legacy", env=env) as server:
        assert "AWS's Neuron package index" in failure_of(server, {})
