"""The boundary between the engine and a device: a step's plan goes in, its results come out."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from shardline_shard.base.errors import RequestError
from shardline_shard.base.request import Request


class Span(Struct, frozen=True, gc=False):
    """All that a forward pass needs of a chunk, and so all that the other ranks are sent.

    Position p lives in block `table[p // block_size]` of each table. Where a table has a window,
    the blocks wholly before the first token's window are no longer the sequence's: never read them.

    Recurrent state is read from the first of `slots`, or is zeros if `start` is 0. It is written
    to the second, which may be the same, as it stands before the drafted tokens. No span reads a
    slot that another of its step writes.

    A last id of -1 - n stands for the token that chunk n of the step before chooses.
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
    key: int = 0  # spans with the same one, other than 0, have the same tables, which only grow

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Step(Struct, tag=True):
    spans: list[Span]
    rows: list[int]  # the tokens whose logits are wanted


class Chunk(Struct, gc=False):
    """One request's share of a step: compute `token_ids[start:end]`.

    The lists belong to the engine, and only grow. On an asynchronous device `token_ids` may lack
    its last token when the step is launched. It has it by the time that the next step is launched,
    or this one's results are read.
    """

    request: Request
    token_ids: Sequence[int]  # the prompt and all that has been generated
    start: int
    end: int
    tables: Sequence[Sequence[int]]  # see Span
    scored: range  # the prompt positions whose logprobs this chunk must report
    num_drafted: int = 0  # the last so many of `token_ids` are guesses, to be checked
    slots: tuple[int, int] = (0, 0)
    length: int = 0  # of `token_ids` once it lacks nothing; 0 if it never did
    source: int = 0  # the chunk of the step before that chooses what it lacks
    key: int = 0  # see Span
    notes: dict[str, Any] = {}

    @property
    def samples(self) -> bool:
        """Whether a new token follows this chunk."""
        return self.end == (self.length or len(self.token_ids))

    @property
    def span(self) -> Span:
        request, ids, start, end = self.request, self.token_ids, self.start, self.end
        return Span(
            ids[start:end] if end <= len(ids) else [*ids[start:], -1 - self.source],
            start,
            self.tables,
            len(request.prompt_ids),
            self.length or len(ids),
            request.adapter,
            self.slots,
            self.num_drafted,
            request.weights,
            self.key,
        )


class Choice(Struct, frozen=True, gc=False):
    id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()


class ChunkResult(Struct, frozen=True, gc=False):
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

        An asynchronous device is given the next step before these results are read, and never two.
        """
