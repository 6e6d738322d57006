"""Compute one request's masks with llguidance, past the limits at which it would give up.

A matcher that meets a limit is dead. The usual limits keep a mask to milliseconds, so a request
starts with them. If it meets one, or its matcher has grown large, it gets a new one from its ids.
"""

import time
from functools import cache

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from shardline_proto.grammars import first_lines
from shardline_shard.base.errors import ErrorCode, RequestError

USUAL = LLParserLimits(verbose_errors=False)
LIFTED = LLParserLimits(  # to several seconds, and some hundred megabytes, for one mask
    initial_lexer_fuel=100_000_000,  # what is left of it pays for the ids that are replayed
    step_lexer_fuel=100_000_000,
    step_max_items=25_000_000,
    max_items_in_row=2**31,
    max_lexer_states=2**20,
    verbose_errors=False,
)
SLICE_S = 0.1  # of replaying ids, before other requests get a turn
CHEAP_S = 0.003  # for a mask, on average
MAX_DEBT_S = 0.03  # by which the latest masks may have passed that
RENEW_AFTER_S = 4  # a matcher frees nothing, and grows by up to 30 MB in a second of work


class Masks:
    """Times are of the CPU, and decide only where a mask is computed, never what it holds."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self.token_ids: list[int] = []  # generated so far; its owner adds to them
        self.bits = b""  # what may follow those, once it is ready
        self.last_cost_s = 0.0
        self._tokenizer = tokenizer
        self._source = source
        self._limits = USUAL
        self._matcher: LLMatcher | None = None
        self._num_consumed = 0
        self._num_masked = -1  # how many ids `bits` follows
        self._num_masks = 0  # that this matcher has given
        self._allowance_s = 0.0  # until it is renewed
        self._debt_s = 0.0

    @property
    def is_ready(self) -> bool:
        return self._num_masked == len(self.token_ids)

    @property
    def is_cheap(self) -> bool:
        """Whether `work` is sure to be brief, and will not raise."""
        return self._matcher is not None and self._limits is USUAL and self._debt_s < MAX_DEBT_S

    def work(self, frees_gil: bool = False) -> None:
        """Come nearer to being ready. Raises RequestError if that can never be."""
        began_s = time.thread_time()
        if self._matcher is None:
            self._matcher = LLMatcher(
                self._tokenizer, self._source, log_level=0, limits=self._limits
            )
            self._num_consumed = self._num_masks = 0
            self._allowance_s = RENEW_AFTER_S
        matcher = self._matcher
        for token_id in self.token_ids[self._num_consumed :]:
            self._consume(matcher, token_id, frees_gil)
            self._num_consumed += 1
            if matcher.is_error() or time.thread_time() > began_s + SLICE_S:
                break
        bits = matcher.compute_bitmask()  # in the midst of a replay, this only refuels the lexer

        self.last_cost_s = cost_s = time.thread_time() - began_s
        if self._num_masks:
            self._debt_s = min(max(0, self._debt_s + cost_s - CHEAP_S), 2 * MAX_DEBT_S)
        # A replay earns twice its cost, so that renewing takes a third of the time at most.
        self._allowance_s += -cost_s if self._num_masks else 2 * cost_s
        if matcher.is_error():
            if self._limits is LIFTED and not self._num_masks:
                raise invalid(matcher.get_error())
            self._matcher, self._limits = None, LIFTED
        elif self._num_consumed == len(self.token_ids):
            self.bits, self._num_masked = bits, self._num_consumed
            self._num_masks += 1
            if self._allowance_s < 0:
                self._matcher = None

    def _consume(self, matcher: LLMatcher, token_id: int, frees_gil: bool) -> None:
        if frees_gil:  # which llguidance does only for two matchers or more
            executor, spare = _consumers()
            executor.consume_token_par([(matcher, token_id), (spare.deep_copy(), 0)])
        else:
            matcher.consume_token(token_id)


@cache
def _consumers() -> tuple[LLExecutor, LLMatcher]:
    return LLExecutor(2), LLMatcher(
        LLTokenizer("byte"), LLMatcher.grammar_from_regex(""), log_level=0
    )


def invalid(cause: str) -> RequestError:
    return RequestError(ErrorCode.INVALID, f"The grammar cannot be used: {first_lines(cause)}")
