"""Whole models with the massive activations and the outlying weights that large models have."""

import copy

import pytest
import torch

from shardline_shard.base.request import Request
from shardline_shard.ops.cpu.library import supported_sets
from tests.support import tokenizers
from tests.support.adapters import ATTENTION, trained
from tests.support.engines import generate, load, random_prompts
from tests.support.models import Reference, save, save_tiny

pytestmark = pytest.mark.skipif(not supported_sets(), reason="the kernels need AVX2")

# Each norm's output is multiplied by these, and the weights that read it are divided.
FACTORS = torch.ones(48).index_put_(
    (torch.tensor([3, 17, 40]),), 2.0 ** torch.tensor([14, -14, 10])
)
READERS = ("q_proj", "k_proj", "v_proj", "gate", "up_proj", "lm_head", "embed_tokens")


def save_with_outliers(folder, **config):
    """A bfloat16 checkpoint and an adapter for it. Returns both as transformers' models."""
    model = Reference(save_tiny(folder / "even", dtype=torch.bfloat16, **config)).model
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data *= FACTORS
        elif any(reader in name for reader in READERS):
            parameter.data /= FACTORS
    base = save(folder / "base", model.bfloat16(), tokenizers.byte_level())
    adapted = trained(base, ATTENTION)
    for name, parameter in adapted.named_parameters():
        parameter.data = parameter.data.bfloat16().float() / (FACTORS if "lora_A" in name else 1)
    adapted.save_pretrained(folder / "adapter")
    return {"": Reference(base).model, "own": adapted.eval()}


@torch.inference_mode()
def logprobs_by(model, prompt, ids):
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(1)[range(len(ids)), ids]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [{}, {"tie_word_embeddings": True}, {"model_type": "mixtral", "intermediate_size": 96}],
    ids=["llama", "tied", "experts"],
)
def test_a_model_with_outliers_is_as_close_as_bfloat16_and_the_same_in_any_company(
    tmp_path, config
):
    models = save_with_outliers(tmp_path, **config)
    settings = {"lora_adapters": (f"own={tmp_path / 'adapter'}",)}
    requests = [
        Request(prompt, 12, ignore_eos=True, adapter=name)
        for prompt in random_prompts([1, 7, 60])
        for name in models
    ]
    quiet = load(tmp_path / "base", prefix_caching=False, **settings).engine
    crowded = load(tmp_path / "base", max_batch_prefill_tokens=11, **settings).engine
    replies = [generate(quiet, [request])[0] for request in requests]
    assert generate(crowded, requests) == replies

    for name, model in models.items():
        ours, theirs, in_bfloat16 = [], [], copy.deepcopy(model).bfloat16()
        for request, tokens in zip(requests, replies, strict=True):
            if request.adapter == name:
                text = request.prompt_ids, [token.id for token in tokens]
                exact = logprobs_by(model, *text)
                ours.append(torch.tensor([token.logprob for token in tokens]) - exact)
                theirs.append(logprobs_by(in_bfloat16, *text) - exact)
        assert torch.cat(ours).abs().mean() < torch.cat(theirs).abs().mean()
