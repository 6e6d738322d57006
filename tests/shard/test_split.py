"""The arithmetic of splitting, with threads for ranks. end_to_end/test_ranks.py has processes."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.request import Request, Sampling
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.checkpoint.record import Record
from shardline_shard.model.layers.attention import Attention
from shardline_shard.model.weights import Loader
from shardline_shard.ops.plain import PlainOps
from shardline_shard.ranks.group import check_sums
from tests.support.engines import assert_matches, finish_all, generate, load, random_prompts
from tests.support.models import edit_tensors, save_tiny
from tests.support.ranks import split_engine


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 40))
def test_each_query_head_is_on_one_rank_beside_its_own_kv_head(kv_heads, group, num_ranks):
    attention, seen = Attention(kv_heads * group, kv_heads, 8, 1.0), Counter()
    for share in (Share(rank, num_ranks) for rank in range(num_ranks)):
        (queries, kv), own = share.heads(attention.heads, kv_heads), attention.split(share)
        assert own == attention.split(Share(0, num_ranks))
        for place, head in enumerate(range(queries.start, queries.stop)):
            assert kv.start + place // (own.heads // own.kv_heads) == head // group < kv.stop
            seen[head] += 1
    assert seen == Counter(range(attention.heads))


def test_llama_70b_over_24_has_three_copies_of_each_kv_head_and_72_query_heads():
    own = Attention(64, 8, 128, 1.0).split(Share(0, 24))
    assert (24 * own.heads, 24 * own.kv_heads) == (72, 3 * 8)


@pytest.mark.parametrize("plain", [False, True])
def test_a_rank_may_hold_nothing_but_padding(tmp_path, plain):
    shape = {"intermediate_size": 5, "attention_bias": True, "mlp_bias": True}
    with split_engine(save_tiny(tmp_path, **shape), 7, disable_custom_kernels=plain) as engine:
        assert_matches(tmp_path, engine, random_prompts([9]))


def test_padding_is_never_chosen_or_listed_though_its_logit_is_the_highest(tmp_path):
    def all_logits_far_below_zero(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 1000
        tensors["lm_head.weight"][:, 0] = -5

    save_tiny(tmp_path, vocab_size=301)
    edit_tensors(tmp_path / "model.safetensors", all_logits_far_below_zero)
    request = Request((5, 6), 8, sampling=Sampling(temperature=50), top_n_tokens=256)
    with split_engine(tmp_path, 4) as engine:
        assert_matches(tmp_path, engine, random_prompts([4]))
        [tokens] = generate(engine, [request])
    assert max(each.id for token in tokens for each in (token, *token.top)) < 301


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "gpt2", pytest.param("qwen3_next", marks=pytest.mark.slow)]
)
def test_int8_is_as_close_when_split_as_when_whole(tmp_path, family):
    def logprobs(engine):
        engine.submit(Request(random_prompts([60])[0], 1, prompt_logprobs=True))
        [outputs] = finish_all(engine).values()
        return torch.tensor([t.logprob for each in outputs for t in each.prompt_tokens[1:]])

    exact = logprobs(load(save_tiny(tmp_path, family)).engine)
    whole = logprobs(load(tmp_path, quantize="int8").engine)
    with split_engine(tmp_path, 3, quantize="int8") as engine:
        error = (logprobs(engine) - exact).abs().median()
    assert 1e-4 < error < 2 * (whole - exact).abs().median()


def test_a_split_model_is_as_independent_of_its_batch_as_a_whole_one(tiny_model):
    requests = [Request(prompt, 8) for prompt in random_prompts([3, 41, 17])]
    with split_engine(tiny_model, 3, prefix_caching=False) as engine:
        assert generate(engine, requests) == [generate(engine, [each])[0] for each in requests]


def test_a_rank_reads_none_of_the_others_slices(folder):
    def spoil_the_second_half(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                own = tensor.T if "o_proj" in name or "down_proj" in name else tensor
                own[(len(own) + 1) // 2 :] = torch.nan

    def load_rank(rank):
        checkpoint = inspect(ShardConfig(str(folder)), Record(), download=False)
        reader = Reader(checkpoint.tensors, torch.float32)
        loader = Loader(checkpoint.model, PlainOps(torch.float32), reader, [Share(rank, 2)])
        return loader.load_all()

    edit_tensors(folder / "model.safetensors", spoil_the_second_half)
    assert load_rank(0)["0.attention_out"].weight.shape == (48, 24)
    with pytest.raises(Refusal, match="NaN"):
        load_rank(1)


def test_a_model_that_transformers_runs_refuses_to_split(tmp_path):
    config = ShardConfig(str(save_tiny(tmp_path, "gpt_neox", intermediate_size=8)), num_shard=2)
    with pytest.raises(Refusal, match=r"gpt_neox models run on transformers.*--num-shard"):
        inspect(config, Record(), download=False)


@pytest.mark.parametrize("world_size", [1, 2])
def test_ranks_whose_all_reduce_does_nothing_refuse_to_start(world_size):
    alone = Group()
    alone.share = Share(0, 2)
    with pytest.raises(Refusal, match=f"world has {world_size}, .* should give 3 gave 1"):
        check_sums(alone, world_size)
