"""Guess a sequence's next tokens from where its last few have come before."""

from collections.abc import Sequence

KEY_TOKENS = 3


class Drafter:
    """A draft is only as long as the match behind it, so one that misses has cost little."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        # One character for each token, which makes the search a single call.
        self._text = "".join(map(chr, token_ids))
        self._source = 0  # where the earlier passage goes on
        self._num_matched = 0
        self._num_needed = KEY_TOKENS  # before it drafts; this rises with misses

    def draft(self, token_ids: Sequence[int], most: int) -> list[int]:
        """`token_ids` must continue those that it last saw."""
        for token_id in token_ids[len(self._text) :]:
            self._text += chr(token_id)
            is_right = self._num_matched and token_ids[self._source] == token_id
            if self._num_matched >= self._num_needed:
                self._num_needed = max(KEY_TOKENS, self._num_needed + (-1 if is_right else 1))
            self._source, self._num_matched = self._source + 1, (self._num_matched + 1) * is_right
        if not self._num_matched:
            if (found := self._text.rfind(self._text[-KEY_TOKENS:], 0, -1)) < 0:
                return []
            self._source, self._num_matched = found + KEY_TOKENS, KEY_TOKENS
        # A passage that runs into the draft itself is a loop, and goes round again.
        count = min(most, self._num_matched - self._num_needed + 1)
        period = len(token_ids) - self._source
        return [token_ids[self._source + index % period] for index in range(count)]
