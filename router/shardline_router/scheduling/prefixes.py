"""Tell from checksums what prompts share, to guess what a shard's prefix cache holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from zlib import crc32

# 32, 48, 64, 96, 128, ...: few for any prompt, and one is within a third of any shared length.
LENGTHS = tuple(base << shift for shift in range(16) for base in (32, 48))
MAX_PREFIXES = 8192  # for each shard
LINK_TOKENS = 64  # a whole number of KV blocks on every device

Prefix = tuple[int, int]  # a length and a checksum; a collision only misplaces a request


def prefixes_of(prompt_ids: Sequence[int], adapter: str = "") -> list[Prefix]:
    """Shortest first."""
    ids, prefixes, start, checksum = array("I", prompt_ids), [], 0, crc32(adapter.encode())
    for length in LENGTHS:
        if length > len(ids):
            break
        start, checksum = length, crc32(ids[start:length], checksum)
        prefixes.append((length, checksum))
    return prefixes


def chain_of(prompt_ids: Sequence[int], adapter: str = "") -> list[int]:
    """A checksum after every so many tokens, short of the last, which is always computed."""
    ids, checksum = array("I", prompt_ids), crc32(adapter.encode())
    ends = range(LINK_TOKENS, len(ids), LINK_TOKENS)
    return [checksum := crc32(ids[end - LINK_TOKENS : end], checksum) for end in ends]


def longest_shared(chain: Sequence[int], others: Iterable[Sequence[int]]) -> int:
    """In tokens."""
    count = 0
    for other in others:
        while count < min(len(chain), len(other)) and other[count] == chain[count]:
            count += 1
    return count * LINK_TOKENS


class PrefixMemory:
    """Forgets as the shard does: the least recently used first, and ends before beginnings."""

    def __init__(self, capacity_tokens: int) -> None:
        self._free_tokens = capacity_tokens
        self._sizes: OrderedDict[Prefix, int] = OrderedDict()  # tokens past the next shorter one

    def num_shared(self, prefixes: Sequence[Prefix]) -> int:
        """How many tokens of this prompt the shard is likely to have."""
        length = 0
        for prefix in prefixes:
            if prefix not in self._sizes:
                break
            length = prefix[0]
        return length

    def add(self, prefixes: Sequence[Prefix]) -> None:
        for index, prefix in reversed(list(enumerate(prefixes))):
            size = prefix[0] - (prefixes[index - 1][0] if index else 0)
            self._free_tokens += self._sizes.pop(prefix, 0) - size
            self._sizes[prefix] = size
        while self._free_tokens < 0 or len(self._sizes) > MAX_PREFIXES:
            self._free_tokens += self._sizes.popitem(last=False)[1]
