"""The one record of what the loader decided, for the log, Describe, /info and `shardline check`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardline_shard.base.errors import Refusal


@dataclass(frozen=True)
class Decision:
    topic: str  # "repair" for a quirk that was mended, and "warning" for one that may matter
    value: str
    source: str  # the file, flag or default that it came from

    def __str__(self) -> str:
        return f"{self.topic}: {self.value} [{self.source}]"


class Record(list[Decision]):
    def note(self, topic: str, value: object, source: object) -> None:
        # Names come from the checkpoint, and must not be able to start a line of the log.
        texts = (" ".join(str(text).split()) for text in (value, source))
        if (decision := Decision(topic, *texts)) not in self:
            self.append(decision)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Have any refusal begin with the setting that led to it."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"{what} cannot be used. {refusal}") from None


def size_text(num_bytes: int) -> str:
    if num_bytes >= 1e9:
        return f"{num_bytes / 1e9:.1f} GB"
    return f"{num_bytes / 1e6:.{0 if num_bytes >= 1e7 else 1}f} MB"


def some(names: list[str], most: int = 3) -> str:
    """A list that cannot flood the log."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")
