"""Follow the running requests of one HTTP call, as one stream of events for every dialect."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from shardline_proto.stops import StopMatcher
from shardline_router.errors import Outdated
from shardline_router.generation import (
    CallPart,
    Completion,
    Event,
    Finish,
    FinishReason,
    Parts,
    Request,
)
from shardline_router.prompt.reader import ReplyReader
from shardline_router.scheduling.dispatcher import Dispatcher

Listener = Callable[[int, Event], None]  # is given the index of the event's prompt
Renew = Callable[
    [int], Awaitable[Request]
]  # prepares one again, for the versions that there are now


class Generation:
    """It has one request for each prompt and choice."""

    def __init__(
        self, requests: Sequence[Request], dispatcher: Dispatcher, began: float, renew: Renew
    ) -> None:
        self.received_at = began
        self.validated_at = time.monotonic()
        self.readers = [*map(_reader_for, requests)]
        self._dispatcher = dispatcher
        self._shows_special_tokens = requests[0].parameters.shows_special_tokens
        self._spells_ids = requests[0].parameters.spells_ids
        self._renew, self._renewals = renew, list[asyncio.Task[None]]()
        self._early: list[tuple[int, Event]] = []
        self._listener: Listener = lambda *news: self._early.append(news)
        self._error: Exception | None = None
        self._has_ended = asyncio.Event()
        self._num_unfinished = len(requests)
        self.jobs = [
            dispatcher.submit(r, partial(self._receive, i), began) for i, r in enumerate(requests)
        ]

    @property
    def num_thought_tokens(self) -> int:
        return sum(reader.num_thought_tokens for reader in self.readers if reader)

    def cancel(self) -> None:
        for task in self._renewals:
            task.cancel()
        for job in self.jobs:
            self._dispatcher.cancel(job)

    async def follow(self, listener: Listener) -> None:
        """Show each event to `listener` as it arrives, until the last. Raises RouterError.

        It is a callback because waking a task for each token costs more than all else done for it.
        """
        for news in self._early:
            listener(*news)
        self._listener = listener
        await self._has_ended.wait()
        if self._error:
            raise self._error

    async def completions(self) -> list[Completion]:
        histories: list[list[Event]] = [[] for _ in self.jobs]
        await self.follow(lambda index, event: histories[index].append(event))
        return [_completion(history) for history in histories]

    def _receive(self, index: int, event: Event | Exception) -> None:
        if self._error:
            return
        if isinstance(event, Outdated):
            self._renewals.append(asyncio.create_task(self._begin_anew(index)))
            return
        try:
            if isinstance(event, Exception):
                raise event
            if self._shows_special_tokens:
                event = _with_special_text(event)
            if reader := self.readers[index]:
                event = self._read(index, reader, event)
            self._listener(index, _with_spelled_ids(event) if self._spells_ids else event)
            self._num_unfinished -= event.finish is not None
        except Exception as error:  # it is this call's alone, and must not reach the shard's loop
            self._error, self.jobs[index].error_type = error, type(error)
        if self._error or not self._num_unfinished:
            self._has_ended.set()

    async def _begin_anew(self, index: int) -> None:
        try:
            request = await self._renew(index)
        except Exception as error:
            return self._receive(index, error)
        self.readers[index] = _reader_for(request)
        return self._dispatcher.resubmit(self.jobs[index], request)

    def _read(self, index: int, reader: ReplyReader, event: Event) -> Event:
        if not (token := event.token):
            return event
        parts, finish = reader.read([token], is_last=event.finish is not None), event.finish
        if reader.stops and (found := reader.stops.found):
            job, reason = self.jobs[index], FinishReason.STOP_SEQUENCE
            counts = len(job.request.prompt_ids), token.position + 1, 0
            finish = replace(
                finish or Finish(reason, *counts, None), reason=reason, stop_text=found
            )
            job.finish = finish
            self._dispatcher.cancel(job)
        return Event((), token, finish, parts)


def _reader_for(request: Request) -> ReplyReader | None:
    own = request.parameters
    if request.layout.is_plain:
        return None
    stops = StopMatcher(own.stop, keep=own.keep_stop_text) if own.stop else None
    return ReplyReader(request.layout, stops, own.min_new_tokens)


def _with_special_text(event: Event) -> Event:
    """The end token is still left out."""
    token, is_end = event.token, event.finish and event.finish.reason is FinishReason.EOS_TOKEN
    if not (token and token.special) or is_end:
        return event
    return replace(event, token=replace(token, text=token.text + token.piece))


def _with_spelled_ids(event: Event) -> Event:
    def spelled(token: Any) -> Any:
        return replace(token, piece=f"token_id:{token.id}", top=[*map(spelled, token.top)])

    scored = [*map(spelled, event.prompt_tokens)]
    return replace(event, prompt_tokens=scored, token=event.token and spelled(event.token))


def _completion(events: Sequence[Event]) -> Completion:
    assert events[-1].finish is not None
    prompt_tokens = [token for event in events for token in event.prompt_tokens]
    tokens, each = [e.token for e in events if e.token], [e.parts for e in events if e.parts]
    return Completion(prompt_tokens, tokens, events[-1].finish, _joined(each) if each else None)


def _joined(each: Sequence[Parts]) -> Parts:
    by_index: dict[int, list[CallPart]] = {}
    for call in (call for parts in each for call in parts.calls):
        by_index.setdefault(call.index, []).append(call)
    calls = [replace(c[0], arguments="".join(p.arguments for p in c)) for c in by_index.values()]
    return Parts("".join(p.reasoning for p in each), "".join(p.content for p in each), calls)
