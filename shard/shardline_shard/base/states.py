"""What a layer remembers of a sequence, and how the layers' memories share the pools."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

MOST_PADDING = 0.1  # of the KV cache, where the layers do not divide into equal groups


@dataclass(frozen=True)
class Paged:
    """Keys and values for each token, in blocks. A window lets go of the old ones."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    is_latent: bool = False  # the values are a part of the keys, and are not stored again


@dataclass(frozen=True)
class Borrowed:
    """The layer reads an earlier layer's keys and values, and has none of its own."""

    layer: int


@dataclass(frozen=True)
class Recurrent:
    """Some float32 arrays, in one slot, whatever the sequence's length."""

    shapes: tuple[tuple[int, ...], ...]


State = Paged | Borrowed | Recurrent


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
    def of(cls, states: Sequence[State | None]) -> "StateLayout":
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
                    cache = replace(state, window=None), lane
                    places[layer] = len(windows), caches.setdefault(cache, len(caches))
                windows.append(state.window)
        places |= {i: places[s.layer] for i, s in enumerate(states) if isinstance(s, Borrowed)}
        shapes = (shape for each in states if isinstance(each, Recurrent) for shape in each.shapes)
        slot_bytes = 4 * sum(map(math.prod, shapes))
        return cls(tuple(windows) or (None,), tuple(c for c, _ in caches), places, slot_bytes)

    def block_bytes(self, block_size: int, value_bytes: int, lanes: int = 1) -> int:
        """A device may pad each head's values to a multiple of `lanes`."""
        keys = sum(c.kv_heads * c.head_dim for c in self.caches)
        apart = (c for c in self.caches if not c.is_latent)
        values = sum(c.kv_heads * (c.head_dim + -c.head_dim % lanes) for c in apart)
        return block_size * value_bytes * (keys + values)


def _depth(counts: Sequence[int]) -> int:
    """The most layers in a group, and so the fewest tables, that waste little."""
    for depth in range(max(counts, default=1), 1, -1):
        if sum(-count % depth for count in counts) <= MOST_PADDING * sum(counts):
            return depth
    return 1
