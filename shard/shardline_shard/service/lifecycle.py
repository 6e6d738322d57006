"""Take a shard from starting to ready, and on to drained or failed."""

import asyncio
import gc
import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import ErrorCode, Refusal, RequestError
from shardline_shard.base.phases import Phase
from shardline_shard.engine.engine import Engine
from shardline_shard.ranks.leader import Leader
from shardline_shard.service.batches import Batches
from shardline_shard.service.pace import Pace
from shardline_shard.startup.loaded import LoadedModel

if TYPE_CHECKING:
    from shardline_shard.base.group import Group

log = logging.getLogger(__name__)

LAST_COLLECTION_S = 1  # for callers to learn that the drain's deadline ended their requests
MAX_TICK_S = 1  # a longer gap between two looks at a step means that the host was paused

Enter = Callable[[Phase, str], None]
Load = Callable[[ShardConfig, Enter, "Group"], LoadedModel]


def _load(config: ShardConfig, enter: Enter, group: "Group") -> LoadedModel:
    from shardline_shard.startup.assembly import load_model

    return load_model(config, enter, group)


@dataclass(frozen=True)
class Serving:
    model: LoadedModel
    batches: Batches


class Lifecycle:
    """Owns the engine thread. Its attributes change only on the event loop's thread."""

    def __init__(self, config: ShardConfig, stop: asyncio.Event, load: Load | None = None) -> None:
        """It sets `stop` if another of the shard's nodes is told to stop."""
        self.config = config
        self.boot_id = secrets.token_hex(8)
        self.phase = Phase.STARTING
        self.detail = "importing torch"
        self.is_stalled = False  # a step is far past its usual time
        self.changed = asyncio.Event()  # is set, and replaced, when `is_ready` may have changed
        self.serving: Serving | None = None
        self.settled = asyncio.Event()  # start-up is over, one way or another
        self._stop, self._load = stop, load or _load
        self._phase_began_at = time.monotonic()
        self._pace = Pace()
        self._watched_step: float | None = None  # by when it began
        self._step_age_s = 0.0
        self._leader: Leader | None = None
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()

    @property
    def is_ready(self) -> bool:
        return self.phase is Phase.READY and not self.is_stalled

    @property
    def activity(self) -> str:
        return "a step is far past its usual time" if self.is_stalled else self.detail

    def start(self) -> None:
        self._enter(self.phase, self.detail)
        if self.config.num_ranks > 1:
            post = self._loop.call_soon_threadsafe
            self._leader = Leader(
                self.config, lambda error: post(self._fail, error), lambda: post(self._stop.set)
            )
        self._chores = [self._loop.create_task(self._watch_progress())]
        threading.Thread(target=self._run_engine, name="engine", daemon=True).start()

    def close(self) -> None:
        """End the other ranks."""
        cause = self.detail if self.failure.done() else None
        self._is_closed = True
        if self._leader:
            self._leader.close(cause)

    async def drain(self) -> None:
        timeout_s = self.config.graceful_termination_timeout
        self._enter(Phase.DRAINING, f"running requests have {timeout_s:g} s to finish")
        if self.serving:
            batches = self.serving.batches
            await batches.wait_until_collected(timeout_s)
            message = "The shard shut down before this request had finished."
            batches.fail_running(RequestError(ErrorCode.DRAINING, message))
            await batches.wait_until_collected(LAST_COLLECTION_S)

    def _run_engine(self) -> None:
        post = self._loop.call_soon_threadsafe

        def enter(phase: Phase, detail: str) -> None:
            post(self._enter, phase, detail)

        try:
            gc.disable()  # collecting only slows these imports, and frees little
            # Imported here, so that the shard answers calls during the seconds that torch takes.
            from shardline_shard.base.group import Group
            from shardline_shard.ranks.group import lead

            gc.freeze()  # so that the collection below has only what loading left to go through
            group = lead(self.config, self._leader) if self._leader else Group()
            model = self._load(self.config, enter, group)
            gc.collect()
            gc.freeze()  # or each full collection walks all of torch's objects, between two tokens
            gc.enable()
            if self._leader:
                self._leader.declare_ready()
            batches = Batches(model.engine, self.config.batch_lease)
            post(self._become_ready, Serving(model, batches))
            engine, number = model.engine, 0
            while True:
                if steps := engine.steps_after(number):  # at first, the self-check's
                    number = steps[-1].number
                    self._pace.note(engine.last_plan.values(), steps[-1].forward_s)
                if outputs := engine.step(wait=True):
                    post(batches.deliver, outputs)
        except BaseException as error:  # a native library's panic is no Exception
            post(self._fail, error)

    def _become_ready(self, serving: Serving) -> None:
        self.serving = serving
        self._chores.append(self._loop.create_task(serving.batches.expire_forever()))
        limit = serving.model.engine.limits.max_total_tokens
        self._enter(Phase.READY, f"{serving.model.id}, up to {limit} tokens a request")

    async def _watch_progress(self) -> None:
        """A disk or a device that hangs leaves the process answering, so only progress tells."""
        while not (fault := self._overdue(now := time.monotonic())):
            await asyncio.sleep(min(0.5, self.config.step_timeout / 4))
            if self.serving:
                self._watch_step(self.serving.model.engine, min(time.monotonic() - now, MAX_TICK_S))
        self._fail(Refusal(f"{self._leader.laggards()} {fault}" if self._leader else fault))

    def _watch_step(self, engine: Engine, tick_s: float) -> None:
        began_at = engine.step_began_at
        is_same = began_at is not None and began_at == self._watched_step
        self._watched_step, self._step_age_s = began_at, self._step_age_s + tick_s if is_same else 0
        is_usual = is_same and not engine.is_swapping
        is_stalled = is_usual and self._step_age_s > self._pace.patience_s(
            engine.running_plan.values()
        )
        if is_stalled == self.is_stalled:
            return
        if is_stalled:
            log.warning(
                "A step has run for %.0f s, far past its usual time. The shard takes no requests "
                "until it ends, and fails at --step-timeout.",
                self._step_age_s,
            )
        else:
            log.info("The stalled step has ended")
        self.is_stalled = is_stalled
        self._announce()

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _overdue(self, now: float) -> str | None:
        config = self.config
        if self.serving is None:
            compiles = self.phase is Phase.COMPILING
            limit_s = config.compile_timeout if compiles else config.start_timeout
            if now - self._phase_began_at > limit_s:
                return (
                    f"Start-up has been {self.phase.name.lower()} ({self.detail}) for over "
                    f"{limit_s:g} s. If it is only slow, raise "
                    f"--{'compile' if compiles else 'start'}-timeout."
                )
        elif self._step_age_s > config.step_timeout:
            return (
                f"One step has run for over {config.step_timeout:g} s, so the device is taken to "
                "be stuck. If it is only slow, lower --max-batch-prefill-tokens or raise "
                "--step-timeout."
            )
        return None

    def _fail(self, error: BaseException) -> None:
        if self.failure.done() or self._is_closed:
            return
        if not isinstance(error, Refusal):
            log.error("The engine stopped", exc_info=error)
        self.phase, self.detail, self.is_stalled = Phase.FAILED, str(error), False
        self._announce()
        self.settled.set()
        self.failure.set_result(error)

    def _enter(self, phase: Phase, detail: str) -> None:
        if self.phase not in (Phase.DRAINING, Phase.FAILED):
            self.phase, self.detail, self._phase_began_at = phase, detail, time.monotonic()
            log.info("%s: %s", phase.name.capitalize(), detail)
            self._announce()
        if phase in (Phase.READY, Phase.DRAINING):
            self.settled.set()
