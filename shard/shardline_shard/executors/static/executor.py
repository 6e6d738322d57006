"""Run a step plan as runs of compiled graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from shardline_shard.base.errors import Refusal, RequestError
from shardline_shard.base.group import Group
from shardline_shard.base.plan import Chunk, ChunkResult, Span, Step
from shardline_shard.executors.static import sampling
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Bucket
from shardline_shard.executors.static.graph import Graph, Inputs
from shardline_shard.sampling.answers import Answerer, is_simple, predicting_positions
from shardline_shard.sampling.sampler import Ids, Scores

Compiled = Callable[[Inputs], Sequence[Tensor]]  # gives the choices and the logits, on the device


class Results:
    """Of one run. Each is fetched from the device only if it is asked for."""

    def __init__(self, choices: Tensor, logits: Tensor) -> None:
        self._choices, self._logits = choices, logits

    @cached_property
    def choices(self) -> list[list[float]]:
        return self._choices.cpu().tolist()

    @cached_property
    def logits(self) -> Scores:
        return self._logits.cpu().numpy()

    def unload(self) -> None:
        self._logits = self._logits.cpu()


@dataclass(frozen=True)
class Piece:
    """What one row of a run computes of a chunk."""

    index: int  # of the chunk
    span: Span
    predicts: bool  # its last position's logits are needed


class StaticExecutor:
    def __init__(
        self, graph: Graph, compiled: Mapping[Bucket, Compiled], group: Group, answerer: Answerer
    ) -> None:
        """`compiled` is smallest first."""
        self._graph = graph
        self._compiled = compiled
        self._group = group
        self._answerer = answerer
        self._most_sequences = max(bucket.sequences for bucket in compiled)
        self._most_tokens = max(bucket.tokens for bucket in compiled)

    def run(self, plan: Sequence[Chunk]) -> Iterator[ChunkResult | RequestError]:
        rows: list[list[tuple[Results, int]]] = [[] for _ in plan]  # that predict, for each chunk
        for pieces in self._runs(plan):
            spans = [piece.span for piece in pieces]
            self._group.announce(Step(spans, []))
            results = self._run(spans, [sampling.draw_for(plan[piece.index]) for piece in pieces])
            for row, piece in enumerate(pieces):
                if piece.predicts:
                    rows[piece.index].append((results, row))
            if any(plan[piece.index].scored for piece in pieces):
                results.unload()  # a scored prompt's logits could fill the device
        return map(self._answer, plan, rows)

    def follow(self, step: Step) -> None:
        self._run(step.spans, [])

    def _runs(self, plan: Sequence[Chunk]) -> Iterator[list[Piece]]:
        """In the plan's order, since a chunk may read blocks that an earlier one fills."""
        run: list[Piece] = []
        for piece in (piece for each in enumerate(plan) for piece in self._pieces(*each)):
            # No slot holds the recurrent state after a draft, so a chunk's drafts share a run.
            num_rows = plan[piece.index].end - piece.span.start if piece.span.num_drafted else 1
            is_full = len(run) + num_rows > self._most_sequences
            if run and (is_full or len(piece.span.token_ids) + len(run[0].span.token_ids) > 2):
                yield run
                run = []
            run.append(piece)
        yield from filter(None, [run])

    def _pieces(self, index: int, chunk: Chunk) -> Iterator[Piece]:
        """A prefill graph gives only its last logits, so tokens to score go through decode."""
        span, predicting = chunk.span, {position + 1 for position in predicting_positions(chunk)}
        start, slots, most_tokens = span.start, span.slots, self._most_tokens
        if start >= span.prompt_length and len(span.token_ids) <= self._most_sequences:
            most_tokens = 1  # accepted drafts, which a recurrent state has yet to take in
        for end in sorted(predicting | {span.end}):
            while start < end:
                stop = min(end, start + most_tokens)
                own = span.token_ids[start - span.start : stop - span.start]
                drafted = int(stop > span.end - span.num_drafted)
                part = replace(span, token_ids=own, start=start, slots=slots, num_drafted=drafted)
                yield Piece(index, part, stop in predicting)
                start, slots = stop, (slots[1], slots[1])

    def _run(self, spans: Sequence[Span], draws: Sequence[tuple[float, float]]) -> Results:
        tokens, end = len(spans[0].token_ids), max(span.end for span in spans)
        bucket = next(
            each
            for each in self._compiled
            if each.sequences >= len(spans)
            and each.tokens >= tokens
            and each.blocks * BLOCK_SIZE >= end
        )
        return Results(*self._compiled[bucket](self._graph.inputs(bucket, spans, draws)))

    def _answer(
        self, chunk: Chunk, rows: Sequence[tuple[Results, int]]
    ) -> ChunkResult | RequestError:
        if is_simple(chunk):
            [(results, row)] = rows
            if choice := sampling.read_choice(chunk, results.choices[row]):
                if chunk.request.on_logits:
                    chunk.request.on_logits(results.logits[row])
                return ChunkResult(choice=choice)
        return self._answerer.answer(chunk, (results.logits[row] for results, row in rows))


def try_out(graph: Graph, bucket: Bucket, compiled: Compiled, spelled: Ids | None) -> None:
    """Run a graph on padding, so that it is loaded, and check its choice against its logits."""
    results = Results(*compiled(graph.inputs(bucket)))
    for (token_id, *_, num_faults), logits in zip(results.choices, results.logits, strict=True):
        best = (logits if spelled is None else logits[spelled]).max()
        if not num_faults and logits[int(token_id) : int(token_id) + 1].tolist() != [best]:
            raise Refusal(
                f"The graph {bucket} chose token {token_id:g}, which is not its likeliest. The "
                "compiler has made a wrong program; try another version of it."
            )
