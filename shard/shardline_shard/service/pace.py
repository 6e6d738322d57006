"""Tell a step that is stuck from one that is only large, by how long others have taken."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median

from shardline_shard.base.plan import Chunk

MIN_STALL_S = 10
STALL_FACTOR = 10  # times what the step could be expected to take
ATTENTION_TOKENS = 4096  # a context of which doubles the cost of a token, roughly

Size = tuple[bool, int]  # whether it has prompts, and its work rounded down to a power of two


class Pace:
    """The engine's thread adds to it, and any thread may ask."""

    def __init__(self) -> None:
        self._times_s: dict[Size, deque[float]] = {}

    def note(self, plan: Iterable[Chunk], seconds: float) -> None:
        if (times_s := self._times_s.get(size := _size(plan))) is None:
            self._times_s[size] = deque([seconds], maxlen=5)
        else:
            times_s.append(seconds)

    def patience_s(self, plan: Iterable[Chunk]) -> float:
        """How long this step may take before it counts as stalled."""
        size = _size(plan)
        usual_s = {each: median(times_s.copy()) for each, times_s in self._times_s.copy().items()}
        # Twice the work takes twice as long at most, so every known size gives a bound.
        bounds_s = (each_s * max(1, 2 * size[1] / work) for (_, work), each_s in usual_s.items())
        expected_s = usual_s.get(size) or min(bounds_s, default=math.inf)
        return max(MIN_STALL_S, STALL_FACTOR * expected_s)


def _size(plan: Iterable[Chunk]) -> Size:
    has_prompts, work = False, 0
    for chunk in plan:
        has_prompts = has_prompts or chunk.start < len(chunk.request.prompt_ids)
        work += (chunk.end - chunk.start) * (ATTENTION_TOKENS + chunk.end)
    return has_prompts, 1 << work.bit_length() >> 1 or 1
