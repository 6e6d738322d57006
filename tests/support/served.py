"""Compare what a server answers over HTTP with transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.support.models import Reference

TEXTS = ["a", "The fox and the dog", "It was late, and nobody was waiting for her. " * 3]


def assert_agrees(server, model, tolerance, texts=TEXTS, num_tokens=8, encode=None):
    """In fewer bits than transformers' float32, a token that nearly ties may win."""

    def ask(text):
        options = {"max_new_tokens": num_tokens, "ignore_eos": True, "decoder_input_details": True}
        return server.generate(text, **options)["details"]

    with ThreadPoolExecutor(len(texts)) as pool:
        replies = [*pool.map(ask, texts)]
    reference, encode = Reference(model), encode or encoder(model)
    for text, reply in zip(texts, replies, strict=True):
        tokens = reply["prefill"] + reply["tokens"]
        ids = [token["id"] for token in tokens]
        assert ids[:-num_tokens] == encode(text)
        rows = reference.logprobs(ids[:-1])
        expected = rows[range(len(rows)), ids[1:]]
        got = [t["logprob"] for t in tokens[1:]]
        assert got == pytest.approx(expected.tolist(), abs=tolerance), expected - expected.new(got)
        assert (rows.amax(1) - expected)[-num_tokens:].max() <= tolerance


def encoder(model):
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


def assert_serves(server, model, texts=TEXTS):
    def ask(text):
        return server.generate(text, max_new_tokens=8, ignore_eos=True)["details"]["tokens"]

    with ThreadPoolExecutor(len(texts)) as pool:
        replies = [*pool.map(ask, texts)]
    reference, encode = Reference(model), encoder(model)
    for text, tokens in zip(texts, replies, strict=True):
        ids, logprobs = ([token[key] for token in tokens] for key in ("id", "logprob"))
        assert len(ids) == 8
        reference.assert_greedy(encode(text), ids, logprobs)
