"""--speculate: fewer steps, and the very same output."""

import random
from dataclasses import replace

import pytest

from shardline_proto.shard_pb2 import Grammar
from shardline_shard.base.request import FinishReason, Request, Sampling
from shardline_shard.engine.drafts import Drafter
from shardline_shard.ops.cpu.library import supported_sets
from tests.support.engines import finish_all, generate, load, tokens_of
from tests.support.models import SMOLLM2


def test_a_draft_grows_with_its_match_and_stops_with_it():
    passage, drafter = list(range(10, 30)), Drafter([])
    lengths = 2, 3, 5, 9
    drafts = [drafter.draft([*passage, 1, *passage[:length]], 4) for length in lengths]
    assert drafts == [[], [13], [15, 16, 17], [19, 20, 21, 22]]
    assert drafter.draft([*passage, 1, *passage[:9], 2], 4) == []


def test_drafts_that_keep_missing_become_rare():
    token_ids, drafter = random.Random(0).choices(range(6), k=2000), Drafter([])
    assert sum(len(drafter.draft(token_ids[:length], 8)) for length in range(1, 2000)) < 20


@pytest.mark.skipif(not supported_sets(), reason="plain torch is not batch-invariant")
def test_output_is_the_same_to_the_last_bit_in_fewer_steps():
    plain, drafting = (load(SMOLLM2, speculate=count).engine for count in (0, 8))
    text = "The quick brown fox jumps over the lazy dog by the old mill. " * 3
    greedy = Request(tuple(plain.vocabulary.tokenizer.encode(text).ids), 24, top_n_tokens=2)
    seeded = Sampling(temperature=0.8, top_p=0.9, frequency_penalty=0.3, seed=1)
    # The answer leaves out a word, so the draft is wrong there and holds the right token later.
    chat = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        '<|im_end|>\n<|im_start|>user\nRepeat this sentence without the word "um": My brother '
        "drove the blue van um down the hill and into the town to buy some bread.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    edited = Request(tuple(plain.vocabulary.tokenizer.encode(chat).ids), 24)
    requests = [greedy, replace(greedy, sampling=seeded), replace(greedy, stop=("old",)), edited]
    expected = generate(plain, requests)
    assert "and into the town" in "".join(token.text for token in expected[-1])
    assert generate(drafting, requests) == expected

    before, sequence = drafting.counters().steps, drafting.submit(greedy)
    finish = finish_all(drafting)[sequence][-1].end
    assert drafting.counters().steps - before == 24 - finish.drafted_tokens < 12


def test_an_end_token_among_the_drafts_ends_the_request(scripted_model):
    engine = load(scripted_model, speculate=8).engine
    text = " one two three four five six seven</s> stop here now please one two"
    sequence = engine.submit(Request(tuple(engine.vocabulary.tokenizer.encode(text).ids), 50))
    outputs = finish_all(engine)[sequence]
    assert "".join(token.text for token in tokens_of(outputs)) == " three four five six seven"
    assert outputs[-1].end.reason is FinishReason.EOS_TOKEN
    assert 0 < outputs[-1].end.drafted_tokens < 6


@pytest.mark.parametrize("grammar", [Grammar(regex="[a-z ]+"), Grammar(regex="[a-z ]{26}")])
def test_a_draft_that_copies_an_end_token_does_not_break_a_grammar(scripted_model, grammar):
    model = load(scripted_model, speculate=8)
    text = " one two three four five six seven</s> stop here now please one two"
    prompt = tuple(model.engine.vocabulary.tokenizer.encode(text).ids)
    sequence = model.engine.submit(Request(prompt, 50, guide=model.grammars.guide(grammar, ())))
    outputs = finish_all(model.engine)[sequence]
    assert "".join(token.text for token in tokens_of(outputs)) == " three four five six seven"
    assert outputs[-1].end.reason is FinishReason.EOS_TOKEN
