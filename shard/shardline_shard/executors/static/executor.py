"""Run a step plan as runs of compiled graphs."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_shard.base.errors import Refusal, RequestError
from shardline_shard.base.group import Group
from shardline_shard.base.plan import Chunk, ChunkResult, Span, Step
from shardline_shard.executors.holdings import Holdings
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Bucket, Ladder
from shardline_shard.executors.static.graph import FED_RUNS, Graph, Inputs, layout_of
from shardline_shard.executors.static.sampling import sample
from shardline_shard.ops.spans import Integers, Spans
from shardline_shard.ops.static.step import first_blocks
from shardline_shard.sampling.answers import Answers, Places
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.rows import predicting_positions

Compiled = Callable[[Inputs], Sequence[Tensor]]  # gives the choices and the logits, on the device


class StaticExecutor:
    """As on a GPU, the sampler runs once the next step or the engine wants the tokens."""

    def __init__(
        self,
        graph: Graph,
        holdings: Holdings,
        compiled: Mapping[Bucket, Compiled],
        group: Group,
        chooser: Chooser,
        place: Callable[[Tensor], Tensor],
    ) -> None:
        self._graph, self._holdings, self._compiled = graph, holdings, compiled
        self._group, self._chooser, self._ladder = group, chooser, Ladder([*compiled])
        self._window = None if None in graph.windows else max(filter(None, graph.windows))
        # What a graph takes if no token is still being chosen, and if no row has a mask.
        self._no_choices = [place(torch.zeros(graph.most_rows, 3)) for _ in range(FED_RUNS)]
        spelled = torch.from_numpy(chooser.spelled_mask)
        self._no_masks = {n: place(spelled.repeat(n, 1)) for n in {b.rows for b in compiled}}
        self._most_redone = min(self._ladder.most_decode_rows, 1 + 2 * graph.most_drafts)
        self._last: Answers | None = None
        self._unchosen: deque[Callable[[], None]] = deque()

    def run(self, plan: Sequence[Chunk]) -> Iterator[ChunkResult | RequestError]:
        self._choose()
        answers = Answers(self._chooser, plan)
        runs = self._launch(plan, answers, self._last)
        if any([chunk.scored for chunk in plan]):  # noqa: C419 (a list is quicker)
            # Its logits could fill the device, so each run is read before the next is launched.
            self._unchosen.append(partial(_in_turn, runs))
        else:
            self._unchosen.extend(runs)
        self._last = answers
        return self._results(answers)

    def follow(self, step: Step) -> None:
        """The step is one of rank 0's runs."""
        [(_, bucket)] = self._runs(spans := Spans.of(step.spans), ())
        self._bring(spans)
        inputs = self._graph.packed(bucket, layout_of(spans, bucket))
        self._compiled[bucket]([*inputs, *self._no_choices])

    def _results(self, answers: Answers) -> Iterator[ChunkResult | RequestError]:
        if answers is self._last:
            self._choose()
        yield from answers.results()

    def _choose(self) -> None:
        while self._unchosen:
            self._unchosen.popleft()()

    def _launch(
        self, plan: Sequence[Chunk], answers: Answers, last: Answers | None
    ) -> Iterator[Callable[[], None]]:
        """For each run, how to choose its tokens."""
        spans, chunks, predicts = self._pieces(plan)
        earlier, joined = self._take_choices(spans.token_ids, last), set[int]()
        if len(spans) > len(plan):  # no slot holds the recurrent state after a draft
            pairs = enumerate(pairwise(spans), 1)
            joined = {at for at, (one, other) in pairs if one.num_drafted and other.num_drafted}
        for own, bucket in self._runs(spans, joined):
            layout = layout_of(part := spans.part(own), bucket)
            places = Places(layout.last_rows.tolist(), chunks[own], (part.ends - 1).tolist())
            if not all(predicts[own]):
                places = Places(*([*compress(each, predicts[own])] for each in places))
            settings = answers.settings(places, bucket.rows)
            self._group.announce(Step(part, []))
            self._bring(part)
            inputs = self._graph.packed(bucket, layout, settings)
            choices, logits = self._compiled[bucket]([*inputs, *earlier])
            choose = partial(sample, partial(self._run_stage, bucket.rows), self._chooser, choices)
            if own.stop == len(spans) and not places.rows:
                answers.wait_for(choices)
            yield partial(answers.settle, places, logits, settings, choose)

    def _pieces(self, plan: Sequence[Chunk]) -> tuple[Spans, list[int], list[bool]]:
        """Spans that each fit a graph, whose each is, and whether its last logits are needed."""
        spans, chunks = [chunk.span for chunk in plan], [*range(len(plan))]
        predicts = [True] * len(plan)
        for at in reversed([i for i, c in enumerate(plan) if not c.start + 1 == c.end == c.length]):
            own = slice(at, at + 1)
            spans[own], predicts[own] = pieces = [*zip(*self._cut(plan[at]), strict=True)]
            chunks[own] = [at] * len(pieces[0])
        return Spans.of(spans), chunks, predicts

    def _cut(self, chunk: Chunk) -> Iterator[tuple[Span, bool]]:
        """A prefill graph gives only a span's last logits, so tokens to score go through decode."""
        span, predicting = chunk.span, {position + 1 for position in predicting_positions(chunk)}
        start, slots, most_tokens = span.start, span.slots, self._ladder.most_prefill_tokens
        if start >= span.prompt_length and len(span.token_ids) <= self._most_redone:
            most_tokens = 1  # accepted drafts, which a recurrent state has yet to take in
        for end in sorted(predicting | {span.end}):
            while start < end:
                stop = min(end, start + most_tokens)
                own = span.token_ids[start - span.start : stop - span.start]
                drafted = int(stop > span.end - span.num_drafted)
                part = replace(span, token_ids=own, start=start, slots=slots, num_drafted=drafted)
                yield part, stop in predicting
                start, slots = stop, (slots[1], slots[1])

    def _take_choices(self, token_ids: Integers, last: Answers | None) -> list[Tensor]:
        """Those that the negative ids refer to, which are changed to name their rows there."""
        if not len(pending := np.flatnonzero(token_ids < 0)):
            return self._no_choices
        assert last is not None
        chunks = -1 - token_ids[pending]
        calls, rows = last.origins[:, chunks]
        fed = sorted({*calls.tolist()})[-FED_RUNS:] if last.choices else []
        token_ids[pending] = -1 - np.searchsorted(fed, calls) * self._graph.most_rows - rows
        for at in np.flatnonzero(calls < min(fed, default=1)):  # the later runs keep it busy
            token_ids[pending[at]] = last.token_of(chunks[at])
        return [*(last.choices[call] for call in fed), *self._no_choices][:FED_RUNS]

    def _runs(self, spans: Spans, joined: Container[int]) -> Iterator[tuple[slice, Bucket]]:
        seen = (spans.ends - 1) // BLOCK_SIZE + 1 - first_blocks(spans, self._window)
        return self._ladder.runs(spans.counts.tolist(), seen.tolist(), joined)

    def _bring(self, spans: Spans) -> None:
        self._holdings.bring(spans, self._group)
        self._graph.store.flush()

    def _run_stage(
        self, rows: int, stage: str, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        given = [self._no_masks[rows] if each is None else each for each in inputs]
        return self._compiled[Bucket(rows, 1, 0, stage)](given)


def _in_turn(calls: Iterator[Callable[[], None]]) -> None:
    for call in calls:
        call()


def check_choices(bucket: Bucket, results: Sequence[Tensor], spelled_mask: Any) -> None:
    """Of a run on example inputs, which ask for the likeliest tokens."""
    choices, rows = (each.cpu().numpy() for each in results)
    spelled = np.unpackbits(spelled_mask, bitorder="little").nonzero()
    for (token_id, _, checksum), row in zip(choices[: len(rows)], rows, strict=True):
        own = row[int(token_id) : int(token_id) + 1].tolist() if np.isfinite(checksum) else None
        if own not in (None, [row[spelled].max()]):
            raise Refusal(
                f"The graph {bucket} chose token {int(token_id)}, which is not its likeliest. The "
                "compiler has made a wrong program; try another version of it."
            )
