"""Turn token ids into text as they arrive.

The tokenizers library has a streaming decoder, but it cannot be flushed when a reply ends inside a
character, and it raises on byte sequences that a sampling model does produce.
"""

from collections.abc import Callable, Iterable, Sequence

from tokenizers import Tokenizer

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
MAX_WAITING_IDS = 16


class _Pieces(dict[int, str]):
    def __init__(self, spell: Callable[[int], str]) -> None:
        self._spell = spell

    def __missing__(self, token_id: int) -> str:
        return self.setdefault(token_id, self._spell(token_id))


class Vocabulary:
    """A tokenizer, and what generation needs to know about its ids."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        # SentencePiece decoders drop the space that begins a text. A token put in front keeps it.
        self._lead_ids: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self.decode(self._lead_ids, continues=False))
        self.pieces = _Pieces(self._spell)  # each token as it reads in the middle of a text

    def decode(self, token_ids: list[int], *, continues: bool) -> str:
        """The text of these tokens: after other text if `continues`, or else at the very start."""
        if continues:
            return self.decode(self._lead_ids + token_ids, continues=False)[self._lead_length :]
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def _spell(self, token_id: int) -> str:
        if token_id in self.special_ids:
            return self.tokenizer.id_to_token(token_id) or ""
        return self.decode([token_id], continues=True)


class Detokenizer:
    """The text that follows a prompt, released a whole character at a time."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._continues = not vocabulary.special_ids.issuperset(prompt_ids)
        self._waiting_ids: list[int] = []  # tokens whose text ends inside a character
        self._num_released = 0  # characters of theirs that were whole, and have been sent

    def push(self, token_id: int) -> str:
        if token_id in self._vocabulary.special_ids:
            return ""
        piece = self._vocabulary.pieces[token_id]
        if self._continues and not self._waiting_ids and REPLACEMENT not in piece:
            return piece
        self._waiting_ids.append(token_id)
        text = self._decode()
        whole = text.rstrip(REPLACEMENT)
        new = whole[self._num_released :]
        self._num_released += len(new)
        if whole == text:
            self._waiting_ids, self._num_released, self._continues = [], 0, True
        elif len(self._waiting_ids) > MAX_WAITING_IDS:
            new += self._release_invalid(text)
        return new

    def flush(self) -> str:
        """At the end: what was still waiting, with U+FFFD for the unfinished character."""
        return self._decode()[self._num_released :]

    def _release_invalid(self, text: str) -> str:
        """Keep few ids waiting, or a run of invalid bytes would be decoded again for each token."""
        ids, decode = self._waiting_ids, self._vocabulary.decode
        for cut in range(-3, -7, -1):  # an unfinished character has three bytes at most
            head = decode(ids[:cut], continues=self._continues)
            if head + decode(ids[cut:], continues=True) == text:
                new = head[self._num_released :]
                self._num_released = max(0, self._num_released - len(head))
                self._waiting_ids, self._continues = ids[cut:], True
                return new
        return ""

    def _decode(self) -> str:
        return self._vocabulary.decode(self._waiting_ids, continues=self._continues)
