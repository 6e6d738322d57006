"""No mix of features changes a reply. Every feature joins this test, in support/mixes.py."""

import os
from collections import Counter, deque
from itertools import islice
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from shardline_shard.base.plan import Chunk
from shardline_shard.engine.blocks import block_key
from shardline_shard.engine.scheduler import Scheduler
from shardline_shard.engine.sequence import Sequence
from shardline_shard.engine.state_manager import StateManager
from shardline_shard.ops.cpu.library import supported_sets
from shardline_shard.sampling import masks
from shardline_shard.sampling.answers import Answer
from shardline_shard.sampling.chooser import Chooser
from tests.support.adapters import save_adapters
from tests.support.breadth import mostly_slow
from tests.support.engines import load
from tests.support.mixes import assert_mix_changes_nothing
from tests.support.models import FAMILIES, edit_tensors, save_tiny
from tests.support.ranks import split_engine

pytestmark = pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")

SEEDS = range(int(os.environ.get("MIX_SEEDS", 24)))
HARD_BRANCHES = "partly right,chunked,cached,preempted,resumed,EOS_TOKEN,STOP_SEQUENCE".split(",")
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [2.0, 3.0, 4.0]}


def save(folder, family="llama", targets=("down_proj",), **config):
    """Its last token mostly decides its next, so it says again what its prompt quotes. All the
    others still show in the logprobs."""

    def weaken_attention(tensors):
        for name, tensor in tensors.items():
            tensor *= 0.01 if "o_proj" in name or "out_proj" in name else 1

    model = save_tiny(folder / "base", family, **config)
    edit_tensors(model / "model.safetensors", weaken_attention)
    adapted = {"target_modules": list(targets)}
    adapters, _ = save_adapters(model, folder, one=adapted, two=adapted | {"use_dora": True})
    return model, {"lora_adapters": adapters}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mixes"))


@pytest.fixture(scope="module")
def model(saved):
    return load(saved[0], **saved[1])


def run(seeds, model, engine=None, **options):
    each = (assert_mix_changes_nothing(s, model, engine or model.engine, **options) for s in seeds)
    return sum(each, Counter())


def test_no_mix_changes_a_reply_in_its_last_bit(model):
    seen = run(SEEDS, model)
    assert [name for name in HARD_BRANCHES if seen[name] < 3] == [], seen


def test_nor_with_a_window_and_rope_that_changes_in_mid_reply(tmp_path):
    scaling = {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 72}
    folder, settings = save(tmp_path, "phi3", **scaling)
    model = load(folder, dtype="bfloat16", **settings)
    assert model.engine.capabilities.kv_variant(60, 60) != model.engine.capabilities.kv_variant(
        60, 80
    )
    assert run(SEEDS[::4], model)["partly right"]


def test_nor_with_windows_that_free_their_blocks_for_full_layers(tmp_path):
    folder, settings = save(tmp_path, "gemma3_text", targets=["v_proj"], tie_word_embeddings=False)
    model = load(folder, **settings)
    assert model.engine.limits.windows == (None, 24, 24)
    seen = run(SEEDS[1::3], model)
    assert [name for name in ("chunked", "cached", "preempted") if not seen[name]] == [], seen


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    base, settings = save(folder, "qwen3_5_moe_text", targets=["in_proj_qkv", "q_proj"])
    return load(base, **settings)


def test_nor_with_recurrent_layers_and_experts(hybrid):
    seen = run(SEEDS[::3], hybrid)
    assert [name for name in HARD_BRANCHES if not seen[name]] == [], seen


def test_nor_when_a_recurrent_request_sits_out_a_planned_step(hybrid, monkeypatch):
    monkeypatch.setattr(masks, "MAX_DEBT_S", 0)
    assert run(SEEDS[::6], hybrid)["sat out"]


def test_it_catches_wrong_drafts_that_reach_the_recurrent_state(hybrid):
    span = Chunk.span.fget
    wrong = property(lambda chunk: replace(span(chunk), num_drafted=0))
    with patch.object(Chunk, "span", wrong), pytest.raises(AssertionError, match="seed"):
        run(SEEDS[::3], hybrid)


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "nemotron_h"))
def test_nor_in_every_family(tmp_path, family):
    targets = ["c_attn", "qkv_proj", "q_proj", "q_b_proj", "in_proj"]
    folder, settings = save(tmp_path, family, targets=targets)
    assert run(SEEDS[1:3], load(folder, **settings))["chunked"]


def test_nor_when_grammars_masks_are_left_to_a_thread(model, monkeypatch):
    monkeypatch.setattr(masks, "MAX_DEBT_S", 0)
    assert run(SEEDS[1::4], model)["sat out"]


@pytest.mark.parametrize("num_ranks", [2, 3])
def test_nor_does_splitting_but_for_rounding(saved, model, num_ranks):
    with split_engine(saved[0], num_ranks, **saved[1]) as engine:
        assert run(SEEDS[num_ranks::10], model, engine, tolerance=1e-3)["partly right"]


def accepting_after_a_wrong_draft():
    add = Answer.add

    def wrong(self, choice):
        later = [*self.waiting][1:]
        add(self, choice)
        if self.chunk.num_drafted and not self.chunk.request.guide:
            self.waiting = deque(later)

    return patch.object(Answer, "add", wrong)


def one_prefix_cache_for_all_adapters():
    return patch.object(Sequence, "_root_key", lambda self: block_key(b"", [self.variant]))


def penalties_that_forget_what_came_before_a_resume():
    extras_at = Chooser.extras_at

    def wrong(self, chunk, position):
        request, token_ids = chunk.request, chunk.token_ids
        start = len(request.prompt_ids)
        forgotten = [0] * len(request.generated_ids)
        ids = [*token_ids[:start], *forgotten, *islice(token_ids, start + len(forgotten), None)]
        return extras_at(self, replace(chunk, token_ids=ids), position)

    return patch.object(Chooser, "extras_at", wrong)


def a_preempted_request_that_keeps_its_count_of_computed_tokens():
    start, release = StateManager.start, StateManager.release

    def remembering(self, sequence):
        sequence.stale = sequence.num_computed
        release(self, sequence)

    def wrong(self, sequence):
        has_started = start(self, sequence)
        sequence.num_computed = max(sequence.num_computed, getattr(sequence, "stale", 0))
        return has_started

    return patch.multiple(StateManager, start=wrong, release=remembering)


def a_chunk_that_starts_one_token_late():
    advance = Scheduler._advance

    def wrong(self, sequence, count, place):
        chunk = advance(self, sequence, count, place)
        is_hit = chunk.start and not chunk.samples and not chunk.scored and count > 1
        return replace(chunk, start=chunk.start + 1) if is_hit else chunk

    return patch.object(Scheduler, "_advance", wrong)


@pytest.mark.parametrize(
    "fault",
    [
        accepting_after_a_wrong_draft,
        one_prefix_cache_for_all_adapters,
        penalties_that_forget_what_came_before_a_resume,
        a_preempted_request_that_keeps_its_count_of_computed_tokens,
        a_chunk_that_starts_one_token_late,
    ],
)
def test_it_catches_a_fault_between_two_features(model, fault):
    with fault(), pytest.raises(AssertionError, match="seed"):
        run(SEEDS, model)
