"""Run a step plan as runs of compiled graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from shardline_shard.base.errors import Refusal, RequestError
from shardline_shard.base.group import Group
from shardline_shard.base.plan import Chunk, ChunkResult, Span, Step
from shardline_shard.executors.holdings import Holdings
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Bucket
from shardline_shard.executors.static.graph import Graph, Inputs
from shardline_shard.executors.static.sampling import sample
from shardline_shard.sampling.answers import Answer, Answerer
from shardline_shard.sampling.rows import predicting_positions, settings_at
from shardline_shard.sampling.sampler import Settings

Compiled = Callable[[Inputs], Sequence[Tensor]]  # gives the choices and the logits, on the device


@dataclass(frozen=True)
class Piece:
    """What one row of a run computes of a chunk."""

    index: int  # of the chunk
    span: Span
    predicts: bool  # its last position's logits are needed


class StaticExecutor:
    def __init__(
        self,
        graph: Graph,
        holdings: Holdings,
        compiled: Mapping[Bucket, Compiled],
        group: Group,
        answerer: Answerer,
    ) -> None:
        """`compiled` is smallest first."""
        self._graph = graph
        self._holdings = holdings
        self._compiled = compiled
        self._group = group
        self._answerer = answerer
        self._most_sequences = max(bucket.sequences for bucket in compiled)
        self._most_tokens = max(bucket.tokens for bucket in compiled)

    def run(self, plan: Sequence[Chunk]) -> Iterator[ChunkResult | RequestError]:
        answers, unread = [Answer(chunk) for chunk in plan], []
        scores_prompt = any(chunk.scored for chunk in plan)
        for pieces in self._runs(plan):
            unread.append(self._launch(answers, pieces))
            if scores_prompt:  # whose logits could fill the device
                unread.pop()()
        return _results(answers, unread)

    def follow(self, step: Step) -> None:
        self._run(step.spans, [])

    def _launch(self, answers: list[Answer], pieces: list[Piece]) -> Callable[[], None]:
        """Returns how to read the run's results."""
        spans = [piece.span for piece in pieces]
        places = [(answers[p.index], p.span.end - 1) if p.predicts else None for p in pieces]
        draws = [settings_at(place[0].chunk, place[1]) if place else Settings() for place in places]
        self._group.announce(Step(spans, []))
        num_rows, (choices, logits) = self._run(spans, draws)

        def run_stage(stage: str, inputs: Inputs) -> Sequence[Tensor]:
            return self._compiled[Bucket(num_rows, 1, 0, stage)](inputs)

        places += [None] * (num_rows - len(places))
        choose = partial(sample, run_stage, self._answerer, choices)
        return partial(self._answerer.settle, places, logits, choose)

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

    def _run(
        self, spans: Sequence[Span], draws: Sequence[Settings]
    ) -> tuple[int, Sequence[Tensor]]:
        tokens, end = len(spans[0].token_ids), max(span.end for span in spans)
        bucket = next(
            each
            for each in self._compiled
            if each.sequences >= len(spans)
            and each.tokens >= tokens
            and each.blocks * BLOCK_SIZE >= end
        )
        self._holdings.bring(spans)
        self._graph.store.flush()
        return bucket.sequences, self._compiled[bucket](self._graph.inputs(bucket, spans, draws))


def _results(
    answers: list[Answer], unread: list[Callable[[], None]]
) -> Iterator[ChunkResult | RequestError]:
    for read in unread:
        read()
    yield from (answer.result() for answer in answers)


def check_choices(bucket: Bucket, results: Sequence[Tensor], spelled_mask: Any) -> None:
    """Of a run on example inputs, which ask for the likeliest tokens."""
    choices, rows = (each.cpu().numpy() for each in results)
    spelled = np.unpackbits(spelled_mask, bitorder="little").nonzero()
    for (token_id, _, checksum), row in zip(choices, rows, strict=True):
        own = row[int(token_id) : int(token_id) + 1].tolist() if np.isfinite(checksum) else None
        if own not in (None, [row[spelled].max()]):
            raise Refusal(
                f"The graph {bucket} chose token {int(token_id)}, which is not its likeliest. The "
                "compiler has made a wrong program; try another version of it."
            )
