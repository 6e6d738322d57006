"""The one generation path, for every dialect and for streamed and whole replies alike."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from msgspec.structs import replace

from shardline_router.config import RouterConfig
from shardline_router.errors import GenerationFailed, Overloaded, Unavailable
from shardline_router.following import Generation
from shardline_router.generation import Parameters, Prompt, Request
from shardline_router.model import ServedModel
from shardline_router.pacing import Pacer
from shardline_router.prompt.preparer import Preparer
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.shards.fleet import Fleet
from shardline_router.telemetry.calls import CALL, Call

LAST_WORDS_S = 1  # for handlers to tell their clients that the drain's deadline has passed
BURST_BYTES = 2**26  # of the admitted bodies, within which a burst has more places
BUSY_S = 1  # after a request, since its caller may be about to send the next


class Pipeline:
    def __init__(self, config: RouterConfig) -> None:
        self.config = config
        self.dispatcher = Dispatcher(config.resume_timeout)
        self.metrics = self.dispatcher.metrics
        self.fleet = Fleet(config, self.dispatcher)
        self.preparer = Preparer(config)
        self.pacer = Pacer(self._is_busy)
        self._num_admitted = self._admitted_bytes = self._num_calls = 0
        self._busy_until = 0.0
        self._is_draining = False
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def model(self) -> ServedModel:
        """The newest. This and the next raise Unavailable until a shard has been ready."""
        return _known(self.fleet.models.newest)

    def choose_model(self, *names: str | None) -> ServedModel:
        """The one for this call, which gives these names for it or for an adapter."""
        CALL.get().model = model = _known(self.fleet.models.choose(names))
        return model

    def check_ready(self) -> None:
        if self._is_draining:
            raise Unavailable("the server is shutting down.")
        if not self.dispatcher.is_ready:
            raise Unavailable("no shard is ready.")

    @contextmanager
    def admit(self, count: int, num_bytes: int = 0) -> Iterator[None]:
        """Hold `count` of the places that queued and running requests share, for such a body."""
        self.check_ready()
        is_light = self._admitted_bytes + num_bytes <= BURST_BYTES
        limit = self.config.most_places if is_light else self.config.sure_places
        if self._num_admitted + count > limit:
            raise Overloaded(f"it takes {limit} requests at a time. Try again shortly.")
        with self.unfinished():
            self._num_admitted += count
            self._admitted_bytes += num_bytes
            try:
                yield
            finally:
                self._num_admitted -= count
                self._admitted_bytes -= num_bytes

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
        model = call.model

        def choose() -> ServedModel:
            return _known(self.fleet.models.choose([parameters.adapter]))

        async def prepare(model: ServedModel, prompt: Prompt) -> list[Request]:
            request = await self.preparer.prepare(model, prompt, parameters)
            return replace(
                request, traceparent=call.span.traceparent if call.span else ""
            ).choices()

        async def renew(index: int) -> Request:
            number, choice = divmod(index, parameters.num_choices)
            new = choose()
            if model and not new.is_version_of(model.id, model.shape):
                raise GenerationFailed("the shard came back with another model.")
            choices = await prepare(new, prompts[number])
            call.num_renewals += 1
            return choices[choice]

        with call.accounting(count) as jobs, self.admit(count, call.body_bytes):
            if not model or parameters.adapter not in ("", *model.adapters):
                model = choose()
            requests = [each for prompt in prompts for each in await prepare(model, prompt)]
            generation = Generation(requests, self.dispatcher, began, renew)
            jobs += generation.jobs
            try:
                yield generation
            finally:
                self._busy_until = time.monotonic() + BUSY_S
                generation.cancel()

    def _is_busy(self) -> bool:
        return self.dispatcher.num_running > 0 or time.monotonic() < self._busy_until

    async def drain(self) -> None:
        """Admit no more, let running requests finish, and fail those that miss the deadline."""
        self._is_draining = True
        self.dispatcher.resume()
        for timeout_s in (self.config.graceful_termination_timeout, LAST_WORDS_S):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._until_idle(), timeout_s)
            self.dispatcher.fail_all(
                GenerationFailed("the server shut down before it had finished.")
            )

    async def _until_idle(self) -> None:
        while self._num_calls:  # a stream lets go for an instant, between generating and sending
            await self._is_idle.wait()


def _known(model: ServedModel | None) -> ServedModel:
    if model is None:
        raise Unavailable("no shard is ready yet.")
    return model
