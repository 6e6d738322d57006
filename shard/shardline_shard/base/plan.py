"""The boundary between the engine and a device: a step's plan goes in, its results come out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from shardline_shard.base.errors import RequestError
from shardline_shard.base.request import Request


@dataclass(frozen=True, slots=True)
class Span:
    """All that a forward pass needs of a chunk, and so all that the other ranks are sent.

    Position p lives in block `table[p // block_size]` of each table. Where a table has a window,
    the blocks wholly before the first token's window are no longer the sequence's: never read them.

    Recurrent state is read from the first of `slots`, or is zeros if `start` is 0. It is written
    to the second, which may be the same, as it stands before the drafted tokens. No span reads a
    slot that another of its step writes.
    """

    token_ids: Sequence[int]  # only those to compute
    start: int
    tables: Sequence[Sequence[int]]  # one for each of the StateLayout's windows
    prompt_length: int
    length: int  # of the prompt and all that has been generated
    adapter: str = ""
    slots: tuple[int, int] = (0, 0)
    num_drafted: int = 0  # the last so many tokens, and never the first
    weights: str = ""  # as in Request. All of a step's spans have the same

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Step(Struct, tag=True):
    spans: list[Span]
    rows: list[int]  # the tokens whose logits are wanted


@dataclass(slots=True)  # freezing would triple the cost of making one
class Chunk:
    """One request's share of a step: compute `token_ids[start:end]`.

    The lists belong to the engine. While the step runs, only `tables` may change, by growing.
    """

    request: Request
    token_ids: Sequence[int]  # the prompt and all that has been generated
    start: int
    end: int
    tables: Sequence[Sequence[int]]  # see Span
    scored: range  # the prompt positions whose logprobs this chunk must report
    num_drafted: int = 0  # the last so many of `token_ids` are guesses, to be checked
    slots: tuple[int, int] = (0, 0)

    @property
    def samples(self) -> bool:
        """Whether a new token follows this chunk."""
        return self.end == len(self.token_ids)

    @property
    def span(self) -> Span:
        request, own = self.request, self.token_ids[self.start : self.end]
        where = self.start, self.tables, len(request.prompt_ids), len(self.token_ids)
        return Span(own, *where, request.adapter, self.slots, self.num_drafted, request.weights)


class Choice(Struct, frozen=True):
    id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()


class ChunkResult(Struct, frozen=True):
    scored: Sequence[Choice] = ()  # the prompt's own tokens
    choice: Choice | None = None
    confirmed: Sequence[Choice] = ()  # chosen before `choice`, and equal to the drafts there

    @property
    def choices(self) -> Sequence[Choice]:
        return (*self.confirmed, self.choice) if self.choice else ()


class Executor(Protocol):
    def run(self, plan: Sequence[Chunk]) -> Iterable[ChunkResult | RequestError]:
        """Compute one step, and answer for each chunk in order.

        A chunk may read blocks that an earlier chunk of the same plan fills. A fault that touches
        only one request is returned in its place; raising means that the device is lost.
        """
