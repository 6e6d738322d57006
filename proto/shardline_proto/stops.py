"""Find stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """With `keep` the text ends just after a stop string; without, just before it."""

    def __init__(self, stops: Sequence[str], *, keep: bool) -> None:
        self._stops = stops
        self._keep = keep
        self._firsts = {stop[0] for stop in stops}
        self.found: str | None = None
        self._tail = ""  # the end of the text so far, if a stop string begins with it

    def push(self, new: str, *, is_last: bool) -> tuple[str, bool]:
        """The text that may now be sent, and whether a stop string has appeared."""
        if not self._tail and self._firsts.isdisjoint(new):
            return new, False
        text = self._tail + new
        num_sent = len(self._tail) if self._keep else 0

        # The match that ends first is the one that a stream of single characters would find.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[num_sent : end if self._keep else start], True

        undecided = min(_possible_start(text, stop) for stop in self._stops)
        self._tail = "" if is_last else text[undecided:]
        return text[num_sent : None if self._keep or is_last else undecided], False


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the text's length if none does."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
