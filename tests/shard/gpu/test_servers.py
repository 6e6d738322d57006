"""Real processes that split a model over GPUs, through HTTP."""

import os
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.fake_gpu import A100, XPU, variables
from tests.support.models import Reference, save_tiny
from tests.support.processes import Http, Process, Shard, failure_of

pytestmark = pytest.mark.slow
SPLIT = ("--num-shard", 2, "--cuda-graphs", 2)


def assert_serves(model, kind, env):
    """Returns the device's name."""
    with (
        Shard(model, "--device", kind, *SPLIT, env=env) as shard,
        Http("router", "--shard", shard.ready().address) as router,
    ):
        tokens = router.ready().generate("one two", max_new_tokens=4)["details"]["tokens"]
        prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode("one two").ids
        ids, logprobs = ([token[key] for token in tokens] for key in ("id", "logprob"))
        assert len(ids) == 4
        Reference(model).assert_greedy(prompt, ids, logprobs)
        return shard.wait_for_log(r"on (\w+ \(.*\)), with KV")[1]


@pytest.mark.parametrize(("machine", "graphs"), [(A100, ", graphs for batches of 2"), (XPU, "")])
def test_a_model_split_over_stand_ins_gives_transformers_tokens(tiny_model, machine, graphs):
    name = assert_serves(tiny_model, machine.kind, variables(replace(machine, count=2)))
    assert name == f"{machine.kind} (2 x {machine.name}, Triton{graphs})"


def test_a_split_hybrid_with_experts_gives_transformers_tokens(tmp_path):
    model = save_tiny(tmp_path, "qwen3_5_moe_text")
    name = assert_serves(model, "cuda", variables(replace(A100, count=2, processors=1)))
    assert name.endswith("graphs for batches of 2)")


def test_a_model_split_over_real_gpus_gives_transformers_tokens(tiny_model):
    if os.environ["TRITON_INTERPRET"] == "1" or torch.accelerator.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert "Triton" in assert_serves(tiny_model, torch.accelerator.current_accelerator().type, {})


def test_gpus_whose_all_reduce_does_nothing_are_refused(tiny_model):
    env = variables(replace(A100, count=2, fault="lonely ranks"))
    settings = ("--model-id", tiny_model, "--listen", "127.0.0.1:0", "--device", "cuda", *SPLIT)
    with Process("shard", *settings, env=env) as shard:
        assert "an all-reduce that should give 3 gave" in failure_of(shard, {})
