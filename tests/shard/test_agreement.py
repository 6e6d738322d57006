"""The decoder against transformers, and against itself in other company."""

from dataclasses import replace

import pytest
import torch

from shardline_shard.base.request import Request, Sampling
from shardline_shard.ops.cpu.library import supported_sets
from tests.support.breadth import mostly_slow
from tests.support.engines import (
    assert_matches,
    finish_all,
    generate,
    load,
    random_prompts,
    tokens_of,
)
from tests.support.models import GPT2, SMOLLM2, Reference, save_tiny

TINY_MODELS = {
    "tied, one KV head": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "biases, head_dim": {"attention_bias": True, "mlp_bias": True, "head_dim": 20},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "qwen2, window off": {"model_type": "qwen2", "use_sliding_window": False},
    "qwen3_moe, renormalised, a dense layer": {
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        "use_sliding_window": True,
        "sliding_window": 24,
    },
    "qwen3_5_text, no attention": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 1,
        "layer_types": None,
        "linear_conv_kernel_dim": 2,
        "linear_num_key_heads": 6,
    },
    "granitemoehybrid, rope and no experts": {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "mamba_conv_bias": False,
        "mamba_n_groups": 3,
    },
    "nemotron_h, no latent": {
        "model_type": "nemotron_h",
        "moe_latent_size": None,
        "use_bias": True,
    },
    "glm4_moe, no norms of heads": {
        "model_type": "glm4_moe",
        "use_qk_norm": False,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt2 options": {
        "model_type": "gpt2",
        "n_inner": 70,
        "activation_function": "relu",
        "scale_attn_by_inverse_layer_idx": True,
    },
}
TEXTS = [
    "Hello",
    "The three primary colours are",
    "def fibonacci(n):\n    ",
    "It was late in the evening when the train pulled in, and nobody was waiting for her. " * 4,
]


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models_match_transformers(tmp_path, name, plain):
    folder = save_tiny(tmp_path, **TINY_MODELS[name])
    engine = load(folder, disable_custom_kernels=plain, max_batch_prefill_tokens=50).engine
    assert_matches(folder, engine, random_prompts([1, 7, 32, 150]))


@pytest.mark.parametrize("model", mostly_slow([SMOLLM2, GPT2], GPT2))  # see test_real_model.py too
def test_real_models_match_transformers_in_float32(model):
    engine = load(model, dtype="float32", prefix_caching=False).engine
    prompts = [tuple(engine.vocabulary.tokenizer.encode(text).ids) for text in TEXTS]
    assert_matches(model, engine, prompts)


def prompt_logprobs(engine, prompt):
    sequence = engine.submit(Request(prompt, 1, prompt_logprobs=True))
    scored = [t for output in finish_all(engine)[sequence] for t in output.prompt_tokens]
    assert tuple(token.id for token in scored) == prompt
    assert scored[0].logprob is None
    return torch.tensor([token.logprob for token in scored[1:]])


@pytest.mark.parametrize("plain", [False, True], ids=["kernels", "plain"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-3), ("float16", 0.03), ("bfloat16", 0.2)]
)
def test_prompt_logprobs_match_in_each_precision_even_when_cached(
    tiny_model, dtype, tolerance, plain
):
    model = load(tiny_model, dtype=dtype, disable_custom_kernels=plain, max_batch_prefill_tokens=70)
    [prompt] = random_prompts([150])
    expected = Reference(tiny_model).logprobs(prompt)[range(149), prompt[1:]]
    for _ in range(2):
        got = prompt_logprobs(model.engine, prompt)
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
    assert model.dtype == dtype


@pytest.fixture(scope="module")
def company():
    """Eighteen requests to SmolLM2 in its default precision, and what each gives alone."""
    model = load(SMOLLM2, prefix_caching=False)
    assert model.dtype == "bfloat16"
    ids = model.engine.vocabulary.tokenizer.encode(TEXTS[-1]).ids
    seeded = Sampling(temperature=0.9, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2)
    requests = [
        Request(
            prompt_ids=(*ids[: (1, 33, 62)[i % 3]], 1000 + i),
            max_new_tokens=16,
            sampling=replace(seeded, seed=i) if i % 2 else Sampling(),
            ignore_eos=True,
            top_n_tokens=2,
        )
        for i in range(18)
    ]
    return requests, [generate(model.engine, [request])[0] for request in requests]


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
@pytest.mark.slow
class TestOutputIsIdenticalToTheLastBit:
    def test_in_a_batch_of_18(self, company):
        requests, alone = company
        engine = load(SMOLLM2, prefix_caching=False, max_batch_prefill_tokens=4096).engine
        before = engine.counters().steps
        assert generate(engine, requests) == alone
        assert engine.counters().steps - before == 16

    def test_chunked(self, company):
        requests, alone = company
        engine = load(SMOLLM2, prefix_caching=False, max_batch_prefill_tokens=7).engine
        assert generate(engine, requests) == alone

    def test_from_a_cached_prefix(self, company):
        requests, alone = company
        engine = load(SMOLLM2).engine
        sequences = [engine.submit(request) for request in requests]
        outputs = finish_all(engine)
        assert [tokens_of(outputs[sequence]) for sequence in sequences] == alone
        assert sum(outputs[sequence][-1].end.cached_tokens >= 32 for sequence in sequences) == 11

    def test_after_preemption(self, company):
        requests, alone = (each[2::3] for each in company)
        engine = load(SMOLLM2, prefix_caching=False, max_batch_total_tokens=6 * 64).engine
        assert generate(engine, requests) == alone
        assert engine.counters().set_asides > 0

    def test_after_resuming(self, company):
        requests, alone = company
        resumed = [
            replace(request, generated_ids=tuple(token.id for token in tokens[:9]))
            for request, tokens in zip(requests, alone, strict=True)
        ]
        assert generate(load(SMOLLM2).engine, resumed) == [tokens[9:] for tokens in alone]
