"""Counters and histograms for one thread, and Prometheus' text format.

prometheus_client would add `_total` to TGI's counter names, and take a lock for every token.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Protocol

Labels = Mapping[str, str]
Sample = tuple[str, Labels, float]  # a suffix for the name, labels, and a value

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Instrument(Protocol):
    def samples(self) -> Iterable[Sample]: ...


class Number:
    """A counter, or the reading of a gauge."""

    __slots__ = ("value",)

    def __init__(self, value: float = 0) -> None:
        self.value = value

    def samples(self) -> Iterator[Sample]:
        yield "", {}, self.value


class Histogram:
    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def samples(self) -> Iterator[Sample]:
        names = [*map(_number, self._bounds), "+Inf"]
        for bound, count in zip(names, accumulate(self._counts), strict=True):
            yield "_bucket", {"le": bound}, count
        yield "_sum", {}, self._sum
        yield "_count", {}, sum(self._counts)


def labelled(label: str, instruments: Mapping[str, Instrument]) -> Iterator[Sample]:
    for key, instrument in instruments.items():
        for suffix, labels, value in instrument.samples():
            yield suffix, {label: key, **labels}, value


def family(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"
    for suffix, labels, value in samples:
        pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
        yield f"{name}{suffix}{pairs and '{' + pairs + '}'} {_number(value)}\n"


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")  # as TGI spells a bound, which queries match as text
