"""Grammars and logit bias, on a random model that would never follow either by itself."""

import json
import re
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLParserLimits
from tokenizers import Tokenizer

from shardline_proto.grammars import compile_source
from shardline_proto.shard_pb2 import Grammar
from shardline_shard.base.errors import ErrorCode
from shardline_shard.base.request import FinishReason, Request, Sampling
from shardline_shard.sampling import masks
from shardline_shard.sampling.grammar import Grammars, Guide
from tests.support import tokenizers
from tests.support.engines import load, tokens_of
from tests.support.models import SMOLLM2, Reference

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [7, 70]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


def run(model, request, grammar=None):
    if grammar is not None:
        request = replace(request, guide=model.grammars.guide(grammar, request.generated_ids))
    sequence, outputs = model.engine.submit(request), []
    while not (outputs and outputs[-1].end):
        for _, output in model.engine.step(wait=True):
            model.engine.confirm(sequence)
            outputs.append(output)
    return outputs


def sampled(seed):
    return Request((5, 6, 7), 400, sampling=Sampling(temperature=1.0, seed=seed))


@pytest.mark.parametrize("seed", range(4))
def test_output_follows_a_schema_and_resumes_within_it(model, seed):
    grammar = Grammar(json_schema=json.dumps(PERSON))
    outputs = run(model, sampled(seed), grammar)
    tokens = tokens_of(outputs)
    person = json.loads("".join(token.text for token in tokens))
    assert (list(person), outputs[-1].end.reason) == (["name", "age"], FinishReason.EOS_TOKEN)
    assert person["age"] in (7, 70)

    resumed = replace(sampled(seed), generated_ids=tuple(token.id for token in tokens[:5]))
    assert [t.id for t in tokens_of(run(model, resumed, grammar))] == [t.id for t in tokens[5:]]


def test_output_follows_a_regex(model):
    pattern = r"\d{3}-(é|日本)"
    tokens = tokens_of(run(model, sampled(0), Grammar(regex=pattern)))
    assert re.fullmatch(pattern, "".join(token.text for token in tokens))


@pytest.mark.parametrize(
    ("grammar", "generated_ids"),
    [
        (Grammar(regex="(a"), ()),
        (Grammar(json_schema="{"), ()),
        (Grammar(regex="a" * 2**19), ()),
        (Grammar(), ()),
        (Grammar(regex="é"), (50,)),
    ],
    ids=["regex", "json", "too large", "empty", "ids that it forbids"],
)
def test_a_grammar_that_cannot_be_used_ends_its_request(model, grammar, generated_ids):
    [output] = run(model, replace(sampled(0), generated_ids=generated_ids), grammar)
    assert output.end.code is ErrorCode.INVALID
    assert "The grammar cannot be used" in str(output.end)


def test_a_tokenizer_with_very_many_added_tokens_keeps_its_grammars():
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens([f"code{index}" for index in range(20_000)])
    grammars = Grammars(tokenizer.to_str(), tokenizer.get_vocab_size(), [tokenizers.EOS])
    allowed = grammars.guide(Grammar(regex="code[0-9]+"), ()).allowed([], 0)
    ids = map(tokenizer.token_to_id, ["c", "code7", "x", "code19999"])
    assert [allowed[token_id] for token_id in ids] == [True, True, False, False]


WORDS = r"(\w+\s?){1,20}"


@pytest.mark.parametrize(
    ("grammar", "limit", "cause"),
    [
        (Grammar(regex=WORDS), {"step_lexer_fuel": 3000}, "too many expressions"),
        (
            Grammar(
                json_schema=json.dumps({"type": "string", "pattern": f"^{WORDS}$", "minLength": 50})
            ),
            {"max_lexer_states": 60},
            "too many states",
        ),
        (Grammar(lark="start: /[a-z]/ start?"), {"step_max_items": 60}, "Too many items"),
        (Grammar(lark="start: /[a-z]/ start?"), {"max_items_in_row": 8}, "Current row has"),
    ],
    ids=["fuel", "states", "items", "row"],
)
def test_a_grammar_is_served_and_resumed_past_each_limit(model, monkeypatch, grammar, limit, cause):
    """With a vocabulary this small, the limits are met only if they are small too."""
    tokenizer, source, ids = model.grammars._tokenizer.result(), compile_source(grammar), []
    monkeypatch.setattr(masks, "USUAL", LLParserLimits(**limit))
    guide = model.grammars.guide(grammar, ())
    free = LLMatcher(tokenizer, source)
    limited = LLMatcher(tokenizer, source, log_level=0, limits=masks.USUAL)
    letter, quote = map(model.engine.vocabulary.tokenizer.token_to_id, 'a"')
    for _ in range(24):
        allowed = guide.allowed(ids, 0)
        assert np.packbits(allowed, bitorder="little").tobytes() == free.compute_bitmask()
        limited.compute_bitmask()
        ids.append(letter if allowed[letter] else quote)
        free.consume_token(ids[-1])
        limited.consume_token(ids[-1])
    assert cause in limited.get_error()
    assert (model.grammars.guide(grammar, ids).allowed(ids, 0) == guide.allowed(ids, 0)).all()


def test_a_matcher_that_is_renewed_at_every_turn_gives_the_same_tokens(model, monkeypatch):
    grammar, request = (
        Grammar(json_schema=json.dumps(PERSON)),
        replace(sampled(0), max_new_tokens=12),
    )
    expected = tokens_of(run(model, request, grammar))
    monkeypatch.setattr(masks, "RENEW_AFTER_S", -1)
    monkeypatch.setattr(masks, "SLICE_S", -1)
    assert tokens_of(run(model, request, grammar)) == expected


def test_others_go_on_while_a_grammar_compiles(model):
    waiting = model.engine.submit(replace(sampled(0), guide=Guide(compiling := Future(), ())))
    assert len(tokens_of(run(model, Request((5,), 4, ignore_eos=True)))) == 4
    model.engine.cancel(waiting)
    assert compiling.cancelled()


def test_logit_bias_forces_and_forbids(model):
    def first(*bias):
        return tokens_of(run(model, Request((5, 6), 1, sampling=Sampling(logit_bias=bias))))[0].id

    assert first((77, 100)) == 77 != first()
    assert first((first(), -100)) != first()


def test_scored_prompt_tokens_list_the_likeliest_ones(model, tiny_model):
    outputs = run(model, Request((5, 6, 7, 8), 1, prompt_logprobs=True, top_n_tokens=2))
    tops = [[c.id for c in token.top] for output in outputs for token in output.prompt_tokens]
    assert tops == [[], *Reference(tiny_model).logprobs((5, 6, 7)).topk(2).indices.tolist()]


@pytest.mark.slow
def test_a_real_vocabulary_is_kept_to_a_pattern_that_grows_ambiguous():
    text = Path(hf_hub_download(SMOLLM2, "tokenizer.json")).read_text()
    tokenizer, pattern = Tokenizer.from_str(text), Grammar(regex=r"(\w+\s?){1,200}")
    grammars = Grammars(text, tokenizer.get_vocab_size(), [2])
    ids = tokenizer.encode("Once upon a time there lived an extraordinary storyteller " * 12).ids
    guide = grammars.guide(pattern, ())
    assert all(guide.allowed(ids[:count], 0)[ids[count]] for count in range(len(ids)))
    assert (grammars.guide(pattern, ids).allowed(ids, 0) == guide.allowed(ids, 0)).all()
