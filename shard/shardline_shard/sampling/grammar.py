"""Keep a request's output within a grammar, through llguidance."""

import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from shardline_proto.grammars import compile_source, first_lines, try_out
from shardline_proto.shard_pb2 import Grammar
from shardline_shard.errors import ErrorCode, RequestError

MAX_ADDED_TOKENS = 4096
LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles in threads of its own, so that neither a step nor a call waits for it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._workers = ThreadPoolExecutor(2, "grammar")
        self._tokenizer = self._workers.submit(_read_tokenizer, tokenizer_json, vocab_size, eos_ids)

    def guide(self, grammar: Grammar, generated_ids: Sequence[int]) -> "Guide":
        return Guide(self._workers.submit(self._compile, grammar, generated_ids), generated_ids)

    def _compile(self, grammar: Grammar, generated_ids: Sequence[int]) -> LLMatcher:
        try:
            source = compile_source(grammar)
            try_out(source)  # only for safety: any fault is found below, with the real tokenizer
            matcher = LLMatcher(self._tokenizer.result(), source, log_level=0, limits=LIMITS)
        except ValueError as error:
            raise _invalid(str(error)) from None
        matcher.consume_tokens(list(generated_ids))
        matcher.compute_bitmask()  # the first is the slowest by far
        return matcher


class Guide:
    """Where one request stands in its grammar. It is rebuilt from ids, as all else is."""

    def __init__(self, compiled: Future[LLMatcher], generated_ids: Sequence[int]) -> None:
        self.compiled = compiled
        self._num_consumed = len(generated_ids)

    def allowed(self, token_ids: Sequence[int], prompt_length: int) -> NDArray[np.bool_]:
        """For each id, and a few past the last, whether it may follow. Raises RequestError."""
        matcher = self.compiled.result()
        matcher.consume_tokens(list(token_ids[prompt_length + self._num_consumed :]))
        self._num_consumed = len(token_ids) - prompt_length
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise _invalid(matcher.get_error())
        return np.unpackbits(bits, bitorder="little").view(np.bool_)


def _read_tokenizer(text: str, vocab_size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    """Added tokens cost llguidance the square of their number, with the GIL held. Those past the
    first few thousand, such as a speech model's codes, are left out, so no grammar allows them."""
    content = json.loads(text)
    added, end = content["added_tokens"], len(content["model"]["vocab"]) + MAX_ADDED_TOKENS
    content["added_tokens"] = kept = [each for each in added if each["id"] < end]
    known = [token_id for token_id in sorted(eos_ids) if token_id < end]
    return LLTokenizer(json.dumps(content) if kept != added else text, vocab_size, known or None)


def _invalid(cause: str) -> RequestError:
    return RequestError(ErrorCode.INVALID, f"The grammar cannot be used: {first_lines(cause)}")
