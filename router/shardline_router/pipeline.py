"""The one generation path, for every dialect and for streamed and whole replies alike."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from shardline_router.config import RouterConfig
from shardline_router.errors import GenerationFailed, Overloaded, RouterError, Unavailable
from shardline_router.generation import Completion, Event, Parameters, Prompt, Request
from shardline_router.model import ServedModel
from shardline_router.pacing import Pacer
from shardline_router.prompt.preparer import Preparer
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.shards.fleet import Fleet
from shardline_router.telemetry.calls import CALL, Call

LAST_WORDS_S = 1  # for handlers to tell their clients that the drain's deadline has passed
BUSY_S = 1  # after a request, since its caller may be about to send the next

Listener = Callable[[int, Event], None]  # is given the index of the event's prompt


class Generation:
    """The running requests of one HTTP call, one for each of its prompts."""

    def __init__(self, requests: Sequence[Request], dispatcher: Dispatcher, began: float) -> None:
        self.received_at = began
        self.validated_at = time.monotonic()
        self._early: list[tuple[int, Event]] = []
        self._listener: Listener = lambda *news: self._early.append(news)
        self._error: Exception | None = None
        self._has_ended = asyncio.Event()
        self._num_unfinished = len(requests)
        self.jobs = [
            dispatcher.submit(r, partial(self._receive, i), began) for i, r in enumerate(requests)
        ]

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

    def _receive(self, index: int, event: Event | RouterError) -> None:
        if self._error:
            return
        try:
            if isinstance(event, RouterError):
                raise event
            self._listener(index, event)
            self._num_unfinished -= event.finish is not None
        except Exception as error:  # it is this call's alone, and must not reach the shard's loop
            self._error, self.jobs[index].error_type = error, type(error)
        if self._error or not self._num_unfinished:
            self._has_ended.set()


def _completion(events: Sequence[Event]) -> Completion:
    assert events[-1].finish is not None
    prompt_tokens = [token for event in events for token in event.prompt_tokens]
    return Completion(prompt_tokens, [e.token for e in events if e.token], events[-1].finish)


class Pipeline:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.dispatcher = Dispatcher(config.resume_timeout)
        self.metrics = self.dispatcher.metrics
        self.fleet = Fleet(config, self.dispatcher)
        self.preparer = Preparer(config)
        self.pacer = Pacer(self._is_busy)
        self._num_admitted = self._num_calls = 0
        self._busy_until = 0.0
        self._is_draining = False
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def model(self) -> ServedModel:
        """Raises Unavailable until a shard has been ready."""
        if self.fleet.model is None:
            raise Unavailable("no shard is ready yet.")
        return self.fleet.model

    def check_ready(self) -> None:
        if self._is_draining:
            raise Unavailable("the server is shutting down.")
        if not self.dispatcher.is_ready:
            raise Unavailable("no shard is ready.")

    @contextmanager
    def admit(self, count: int) -> Iterator[ServedModel]:
        """Hold `count` of the places that queued and running requests share."""
        self.check_ready()
        if self._num_admitted + count > (limit := self.config.max_concurrent_requests):
            raise Overloaded(f"it takes {limit} requests at a time. Try again shortly.")
        with self.unfinished():
            self._num_admitted += count
            try:
                yield self.model()
            finally:
                self._num_admitted -= count

    @contextmanager
    def unfinished(self) -> Iterator[None]:
        """A drain waits for this. It takes no place, so it may go at its caller's pace."""
        self._num_calls += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._num_calls -= 1
            if self._num_calls == 0:
                self._is_idle.set()

    @asynccontextmanager
    async def generate(
        self, prompts: Sequence[Prompt], parameters: Parameters
    ) -> AsyncIterator[Generation]:
        """Every refusal is raised on entry, before a reply begins. Leaving cancels what remains."""
        began = time.monotonic()
        call, count = CALL.get(None) or Call(self.metrics), len(prompts) * parameters.num_choices
        with call.accounting(count) as jobs, self.admit(count) as model:
            requests = [await self.preparer.prepare(model, p, parameters) for p in prompts]
            requests = [choice for request in requests for choice in request.choices()]
            if self.model().fingerprint != model.fingerprint:
                raise Unavailable("the model has just been replaced. Try again.")
            if call.span:
                requests = [replace(each, traceparent=call.span.traceparent) for each in requests]
            generation = Generation(requests, self.dispatcher, began)
            jobs += generation.jobs
            try:
                yield generation
            finally:
                self._busy_until = time.monotonic() + BUSY_S
                for job in generation.jobs:
                    self.dispatcher.cancel(job)

    def _is_busy(self) -> bool:
        return self.dispatcher.num_running > 0 or time.monotonic() < self._busy_until

    async def drain(self) -> None:
        """Admit no more, let running requests finish, and fail those that miss the deadline."""
        self._is_draining = True
        for timeout_s in (self.config.graceful_termination_timeout, LAST_WORDS_S):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._until_idle(), timeout_s)
            self.dispatcher.fail_all(
                GenerationFailed("the server shut down before it had finished.")
            )

    async def _until_idle(self) -> None:
        while self._num_calls:  # a stream lets go for an instant, between generating and sending
            await self._is_idle.wait()
