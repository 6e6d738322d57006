"""Compare what a server answers over HTTP with transformers."""

from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from tests.support.models import Reference

TEXTS = ["a", "The fox and the dog", "It was late, and nobody was waiting for her. " * 3]


def assert_serves(server, model, texts=TEXTS):
    def ask(text):
        return server.generate(text, max_new_tokens=8, ignore_eos=True)["details"]["tokens"]

    with ThreadPoolExecutor(len(texts)) as pool:
        replies = [*pool.map(ask, texts)]
    reference, encode = Reference(model), Tokenizer.from_file(f"{model}/tokenizer.json").encode
    for text, tokens in zip(texts, replies, strict=True):
        ids, logprobs = ([token[key] for token in tokens] for key in ("id", "logprob"))
        assert len(ids) == 8
        reference.assert_greedy(encode(text).ids, ids, logprobs)
