"""Run a step plan on our own decoder, on a CPU or a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.base.errors import RequestError
from shardline_shard.base.plan import Chunk, ChunkResult, Step
from shardline_shard.executors.holdings import Holdings
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.spans import Spans, integers
from shardline_shard.sampling.answers import Answers
from shardline_shard.sampling.chooser import Chooser

LOGIT_ROWS = 48  # logits are wide, so only this many rows of them exist at a time


@dataclass
class DecoderExecutor:
    """A step's tokens are chosen as late as can be: when the next step or the engine wants them.
    By then the host knows all the tokens before, and has made their masks while the layers ran."""

    decoder: Decoder
    holdings: Holdings
    chooser: Chooser
    logit_rows: int = LOGIT_ROWS
    explaining_faults: Callable[[], AbstractContextManager[None]] = nullcontext
    _last: Answers | None = None
    _unchosen: Iterator[Tensor] | None = None  # its logits

    @torch.inference_mode()
    def run(self, plan: Sequence[Chunk]) -> Iterator[ChunkResult | RequestError]:
        spans, answers = Spans.of([chunk.span for chunk in plan]), Answers(self.chooser, plan)
        _, chunks, positions = answers.places
        rows = [*chunks]
        if not spans.is_decoding:
            first_rows = spans.counts.cumsum() - spans.ends
            rows = (first_rows[integers(chunks)] + integers(positions)).tolist()
        with self.explaining_faults():
            last, ids = self._choose(), None
            if spans.token_ids.min() < 0:
                assert last is not None
                ids = self.decoder.ops.send(last.resolve(spans.token_ids))
            self.decoder.group.announce(step := Step(spans, rows))
            self._last, self._unchosen = answers, self._logits(step, ids)
        return self._results(answers)

    @torch.inference_mode()
    def follow(self, step: Step) -> None:
        """Play the part of a rank other than 0."""
        step.spans, ids = (spans := Spans.of(step.spans)), None
        if spans.token_ids.min() < 0:
            ids = self.decoder.ops.send(torch.from_numpy(spans.token_ids))
        for _ in self._logits(step, ids):
            pass

    def _results(self, answers: Answers) -> Iterator[ChunkResult | RequestError]:
        with torch.inference_mode(), self.explaining_faults():
            if answers is self._last:
                self._choose()
            results = answers.results()
        yield from results

    def _choose(self) -> Answers | None:
        logits, self._unchosen = self._unchosen, None
        return self._last.choose(logits) if self._last and logits else self._last

    def _logits(self, step: Step, ids: Tensor | None) -> Iterator[Tensor]:
        """The layers are launched at once. Every rank must take all the stretches."""
        decoder, count = self.decoder, self.logit_rows
        ids = None if ids is None else decoder.group.broadcast(ids)
        self.holdings.bring(step.spans, decoder.group)
        states, slots = decoder.forward(step.spans, step.rows, ids)
        stretches = (slice(start, start + count) for start in range(0, len(step.rows), count))
        return (decoder.logits(states[s], None if slots is None else slots[s]) for s in stretches)
