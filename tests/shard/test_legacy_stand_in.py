"""The stand-in for transformers-neuronx is right when used rightly, and each of its traps bites."""

import pytest
import torch
import transformers

from tests.support import legacy_device
from tests.support.engines import random_prompts
from tests.support.models import Reference, edit_json, save_tiny

PROMPT, OTHER = random_prompts([6, 9])


@pytest.fixture(scope="module", autouse=True)
def _library(tmp_path_factory):
    with legacy_device.installed(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("compiler"))
        patch.setenv("NEURON_COMPILE_CACHE_URL", str(folder))
        yield


def build(folder, **options):
    library = legacy_device.library()
    batching = library.ContinuousBatchingConfig(batch_size_for_shared_caches=3)
    config = library.NeuronConfig(continuous_batching=batching, compilation_worker_count=1)
    options = {"n_positions": [16, 32], "context_length_estimate": [16, 32]} | options
    model = library.LlamaForSampling.from_pretrained(
        folder, batch_size=3, neuron_config=config, **options
    )
    model.to_neuron()
    return model


def call(model, slot, token_ids, start=0):
    positions = torch.arange(start, start + len(token_ids))
    return model(torch.tensor([token_ids]), positions[None], torch.tensor([slot]))[0]


def continues_rightly(model, folder, meanwhile=lambda: None):
    """Whether the tokens after PROMPT, in slot 1, are transformers' own."""
    token_ids = [*PROMPT, int(call(model, 1, PROMPT).argmax())]
    meanwhile()
    for _ in range(12):
        token_ids.append(int(call(model, 1, token_ids[-1:], len(token_ids) - 1).argmax()))
    expected = Reference(folder).logprobs(token_ids).argmax(dim=1)[len(PROMPT) - 1 : -1]
    return token_ids[len(PROMPT) :] == expected.tolist()


@pytest.fixture(scope="module")
def model(_library, tiny_model):
    return build(tiny_model)


def test_a_prefill_of_another_slot_disturbs_nobody(model, tiny_model):
    assert continues_rightly(model, tiny_model, lambda: call(model, 0, OTHER))


def test_a_slot_that_is_left_out_of_a_decode_gives_wrong_tokens(model, tiny_model):
    call(model, 0, OTHER)
    assert not continues_rightly(model, tiny_model, lambda: call(model, 0, [7], len(OTHER)))


def test_a_prompt_of_one_token_gives_the_other_slots_wrong_tokens(model, tiny_model):
    assert not continues_rightly(model, tiny_model, lambda: call(model, 0, [7]))


def test_a_prefill_must_start_at_0_and_fit_a_bucket(model, tiny_model):
    with pytest.raises(AssertionError, match="after position 0"):
        call(model, 0, OTHER, start=4)
    with pytest.raises(AssertionError, match="largest bucket"):
        call(model, 0, [7] * 33)
    halved = build(tiny_model, n_positions=32, context_length_estimate=None)
    with pytest.raises(AssertionError, match="largest bucket"):
        call(halved, 0, [7] * 17)


def test_a_decode_needs_ids_and_positions_of_one_dtype(model):
    with pytest.raises(RuntimeError, match="same dtype"):
        model(torch.tensor([[7]]), torch.tensor([[3]], dtype=torch.int32), torch.tensor([0]))


def test_a_padded_row_ends_at_its_largest_position(model):
    padding = [0] * (len(OTHER) - len(PROMPT))
    positions = [[*range(len(PROMPT)), *padding], [*range(len(OTHER))]]
    rows = model(*map(torch.tensor, ([[*PROMPT, *padding], OTHER], positions, [2, 0])))
    torch.testing.assert_close(rows, torch.stack([call(model, 1, p) for p in (PROMPT, OTHER)]))


def test_nan_that_a_slot_once_held_spoils_its_next_sequence(tiny_model):
    model = build(tiny_model)
    model.cores.embedding[1] = torch.nan
    call(model, 0, [1] * 30)
    call(model, 0, [7] * 16)
    assert call(model, 0, [7], 16).isnan().all()


def test_the_rope_base_is_lost_under_transformers_5(folder):
    edit_json(folder / "config.json", without=["rope_parameters"], rope_theta=1e6)
    is_old = transformers.__version__.startswith("4.")
    assert continues_rightly(build(folder), folder) == is_old


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True},
        {"mlp_bias": True},
        {"hidden_act": "relu"},
        {"model_type": "mistral", "head_dim": 8, "sliding_window": 4},
    ],
    ids=str,
)
def test_what_it_does_not_read_gives_wrong_tokens(tmp_path, config):
    assert not continues_rightly(build(save_tiny(tmp_path, **config)), tmp_path)


def test_another_head_dim_or_rope_fails(tmp_path):
    with pytest.raises(RuntimeError):
        call(build(save_tiny(tmp_path / "a", head_dim=12)), 0, PROMPT)
    with pytest.raises(ValueError, match="linear"):
        build(save_tiny(tmp_path / "b", rope_scaling={"rope_type": "linear", "factor": 2.0}))
