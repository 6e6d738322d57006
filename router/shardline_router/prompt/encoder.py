"""Tokenise text of any length in bounded steps.

The tokenizers library takes some 400 bytes for each character that it encodes at once: nearly a
gigabyte for a 2 MB body. So a long text is encoded in overlapping windows, which are joined only
where both read the text the same way.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenizers import Tokenizer

from shardline_router.errors import Invalid

WINDOW_CHARACTERS = 4096
MAX_WINDOW_CHARACTERS = 2**16  # to which it doubles, while two windows disagree


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens, and the characters of the text that each covers."""

    ids: list[int]
    spans: list[tuple[int, int]]

    def between(self, start: int, end: int) -> "Stretch":
        """The tokens that begin at or after character `start`, and before `end`."""
        first, last = (bisect_left(self.spans, (at, 0)) for at in (start, end))
        return Stretch(self.ids[first:last], self.spans[first:last])

    def boundary(self, at: int) -> int:
        """Where the last token that begins by character `at` begins; 0 if none does."""
        index = bisect_right(self.spans, at, key=lambda span: span[0])
        return self.spans[index - 1][0] if index else 0


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, window: int = WINDOW_CHARACTERS, eos_ids: Sequence[int] = ()
    ) -> None:
        self.eos_ids = tuple(eos_ids)
        self._tokenizer = tokenizer
        self._window = window
        # The special tokens that the tokenizer puts around a raw prompt, such as BOS.
        probe = tokenizer.encode("a")
        is_added = [source is None for source in probe.sequence_ids]
        num_leading = len(list(takewhile(bool, is_added)))
        self.leading_ids: list[int] = probe.ids[:num_leading]
        self.trailing_ids: list[int] = probe.ids[len(is_added) - sum(is_added) + num_leading :]
        # The tokens that a grammar must name by id, since llguidance keeps them out of all text.
        self.marker_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        added = tokenizer.get_added_tokens_decoder()
        self.word_ids = {i for i in self.marker_ids.values() if not added[i].special}

    def decode(self, token_ids: Sequence[int]) -> str:
        # The batch form releases the GIL.
        [text] = self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)
        return str(text)

    def encode(self, text: str) -> list[int]:
        return [each for stretch in self.stretches(text) for each in stretch.ids]

    def spelling(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    def stretches(self, text: str) -> Iterator[Stretch]:
        """The text's tokens, with no special ones added. Each step is a short piece of work."""
        margin = self._window // 8
        start, done, size = 0, 0, self._window
        current = self._encode(text, start, size)
        while start + size < len(text):
            # Neither window is trusted near its edge, where it lacks context.
            cut = current.boundary(start + size - 2 * margin)
            lead = current.boundary(cut - margin)
            following = self._encode(text, lead, self._window)
            overlap = (cut, cut + margin)
            if lead > done and current.between(*overlap) == following.between(*overlap):
                yield current.between(done, cut)
                start, done, size, current = lead, cut, self._window, following
            elif size >= MAX_WINDOW_CHARACTERS:
                raise Invalid(
                    f"the text has a run of over {size} characters, from character {start}, in "
                    "which the tokenizer finds no break. Shorten that run."
                )
            else:
                size *= 2
                current = self._encode(text, start, size)
        yield current.between(done, len(text) + 1)

    def _encode(self, text: str, start: int, size: int) -> Stretch:
        # The batch form releases the GIL.
        window = [text[start : start + size]]
        [encoding] = self._tokenizer.encode_batch(window, add_special_tokens=False)
        return Stretch(encoding.ids, [(start + a, start + b) for a, b in encoding.offsets])
