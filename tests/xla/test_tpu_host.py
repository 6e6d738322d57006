"""A v5e 2x4 host as real processes, with XLA's CPU devices in place of its chips."""

import io
import json
import os

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

from tests.support import tokenizers
from tests.support.deployments import assert_started, container, save_llama, save_llama_3
from tests.support.hosts import shard_environments, tpu_host
from tests.support.hub import TOKEN
from tests.support.layouts import assert_each_replica_serves, compile_and_verify
from tests.support.models import edit_json, edit_tensors
from tests.support.network import on_a_lone_host
from tests.support.processes import Http, failure_of
from tests.support.served import assert_agrees

pytestmark = [
    pytest.mark.deployments,
    pytest.mark.skipif(
        os.environ.get("XLA_DISABLE_FUNCTIONALIZATION") == "1", reason="one setting is enough"
    ),
]

TEXTS = ["the lazy fox", "a", "one two three four five six", "hello world é"]


def on_gke(folder, model):
    flags = (
        "--model-id=acme/private-tune --max-concurrent-requests=4 --max-input-length=32 "
        "--max-total-tokens=64 --max-batch-size=1"
    )
    env = tpu_host(folder, "v5e-8") | {"HF_TOKEN": TOKEN}
    return container(folder, {"acme/private-tune": model}, flags, env, 80)


def assert_serves_on_eight_chips(folder, model, tolerance, encode=None):
    with on_gke(folder, model) as server:
        assert_started(server, "1 shard split 8 ways, with --device tpu on 8 TPU chips (v5e)")
        [[only]] = shard_environments(server)
        assert only["TPU_VISIBLE_CHIPS"] == "0,1,2,3,4,5,6,7"
        assert_agrees(server, model, tolerance, TEXTS, encode=encode)
        assert server.post("/generate", {"inputs": " one" * 33}).status_code == 422
    assert [*(folder / "data").rglob("config.json")]


def test_a_llama_3_fine_tune_with_an_odd_vocabulary_takes_all_eight_chips_unasked(tmp_path):
    model = save_llama_3(tmp_path / "model", 32)
    assert json.loads((model / "config.json").read_text())["vocab_size"] % 8
    assert_serves_on_eight_chips(tmp_path, model, 0.05)


def test_a_llama_2_fine_tune_with_only_tokenizer_model_and_bin_weights_serves(tmp_path):
    model = save_llama(tmp_path / "model", 32, 32, "float16", vocab_size=342, eos_token_id=2)
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    (model / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tokenizers.TEXT]),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=342,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (model / "tokenizer.model").write_bytes(trained.getvalue())
    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue(), add_bos=True)
    assert_serves_on_eight_chips(tmp_path, model, 0.02, pieces.encode)


def test_a_reward_model_ends_the_container_with_its_name_and_does_not_hang(tmp_path):
    model = save_llama(tmp_path / "model", 32, 32, "float16")
    edit_json(model / "config.json", architectures=["LlamaForSequenceClassification"])
    edit_tensors(
        model / "model.safetensors",
        lambda tensors: tensors.update({"score.weight": tensors.pop("lm_head.weight")[:1]}),
    )
    with on_gke(tmp_path, model) as server:
        assert "LlamaForSequenceClassification is not a causal" in failure_of(server, {})
        assert not any(call.endswith("model.safetensors") for call in server.hub.calls)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_eight_replicas_each_serve_on_a_chip_and_a_port_of_their_own(tmp_path, tiny_model):
    flags = ("--model-id", tiny_model, "--replicas", 8, "--max-batch-size", 1)
    env = tpu_host(tmp_path, "v5e-8")
    with on_a_lone_host(), Http("serve", *flags, "--max-total-tokens", 64, env=env) as server:
        assert_each_replica_serves(server, tiny_model, 8)
        shards = shard_environments(server)
    assert [only["TPU_VISIBLE_CHIPS"] for [only] in shards] == list("01234567")
    assert len({only["TPU_PROCESS_PORT"] for [only] in shards}) == 8


def test_compile_keeps_every_graph_and_verify_passes_each(tmp_path, tiny_model):
    limits = ("--max-batch-size", 2, "--max-total-tokens", 64, "--cache-dir", tmp_path)
    compiled, verified = compile_and_verify(
        "--model-id", tiny_model, "--device", "xla", *limits, env={}
    )
    assert "Wrote 9 file(s)" in compiled
    assert "3 of 3 shapes" in verified
