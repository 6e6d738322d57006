"""What a layer remembers of a sequence, and how the layers' memories share the pools."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MOST_PADDING = 0.1  # of the KV cache, where the layers do not divide into equal groups


@dataclass(frozen=True)
class Paged:
    """Keys and values for each token, in blocks. A window lets go of the old ones."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class Recurrent:
    """Some float32 arrays, in one slot, whatever the sequence's length."""

    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class StateLayout:
    """Paged layers of one kind form groups of equal depth, each with a block table of its own.

    All tables draw on one pool, whose blocks span `caches`. So memory that a window lets go of
    serves any other layer. All recurrent layers share one slot number.
    """

    windows: tuple[int | None, ...]  # of each block table; those with none come first
    caches: tuple[Paged, ...]
    places: Mapping[int, tuple[int, int]]  # a paged layer's table, and its cache
    slot_bytes: int

    @classmethod
    def of(cls, states: Sequence[Paged | Recurrent]) -> "StateLayout":
        alike: defaultdict[Paged, list[int]] = defaultdict(list)
        for layer, state in enumerate(states):
            if isinstance(state, Paged):
                alike[state].append(layer)
        depth = _depth([len(layers) for layers in alike.values()])
        windows: list[int | None] = []
        caches: dict[tuple[Paged, int], int] = {}
        places = {}
        for state in sorted(alike, key=lambda each: each.window is not None):
            for start in range(0, len(alike[state]), depth):
                for lane, layer in enumerate(alike[state][start : start + depth]):
                    cache = Paged(state.kv_heads, state.head_dim), lane
                    places[layer] = len(windows), caches.setdefault(cache, len(caches))
                windows.append(state.window)
        shapes = (shape for each in states if isinstance(each, Recurrent) for shape in each.shapes)
        slot_bytes = 4 * sum(map(math.prod, shapes))
        return cls(tuple(windows) or (None,), tuple(c for c, _ in caches), places, slot_bytes)

    def block_bytes(self, block_size: int, value_bytes: int, lanes: int = 1) -> int:
        """A device may pad each head's values to a multiple of `lanes`."""
        widths = (c.kv_heads * (2 * c.head_dim + -c.head_dim % lanes) for c in self.caches)
        return block_size * value_bytes * sum(widths)


def _depth(counts: Sequence[int]) -> int:
    """The most layers in a group, and so the fewest tables, that waste little."""
    for depth in range(max(counts, default=1), 1, -1):
        if sum(-count % depth for count in counts) <= MOST_PADDING * sum(counts):
            return depth
    return 1
