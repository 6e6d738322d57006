"""Take a shard from starting to ready, and on to drained or failed."""

import asyncio
import gc
import logging
import secrets
import threading
import time
from dataclasses import dataclass

from shardline_shard.config import ShardConfig
from shardline_shard.engine.engine import Engine
from shardline_shard.errors import ErrorCode, Refusal, RequestError
from shardline_shard.service.batches import Batches
from shardline_shard.state import LoadedModel, Phase

log = logging.getLogger(__name__)

LAST_COLLECTION_S = 1  # for callers to learn that the drain's deadline ended their requests


@dataclass(frozen=True)
class Serving:
    model: LoadedModel
    batches: Batches


class Lifecycle:
    """Owns the engine thread. Its attributes change only on the event loop's thread."""

    def __init__(self, config: ShardConfig) -> None:
        self.config = config
        self.boot_id = secrets.token_hex(8)
        self.phase = Phase.STARTING
        self.detail = "importing torch"
        self.serving: Serving | None = None
        self.settled = asyncio.Event()  # start-up is over, one way or another
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()

    def start(self) -> None:
        self._enter(self.phase, self.detail)
        threading.Thread(target=self._run_engine, name="engine", daemon=True).start()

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
            from shardline_shard.startup import load_model

            model = load_model(self.config, enter)
            gc.collect()
            gc.freeze()  # or each full collection walks all of torch's objects, between two tokens
            gc.enable()
            batches = Batches(model.engine, self.config.batch_lease)
            post(self._become_ready, Serving(model, batches))
            while True:
                if outputs := model.engine.step(wait=True):
                    post(batches.deliver, outputs)
        except BaseException as error:  # a native library's panic is no Exception
            post(self._fail, error)

    def _become_ready(self, serving: Serving) -> None:
        self.serving = serving
        chores = (serving.batches.expire_forever(), self._watch_steps(serving.model.engine))
        self._chores = [self._loop.create_task(chore) for chore in chores]
        limit = serving.model.engine.limits.max_total_tokens
        self._enter(Phase.READY, f"{serving.model.id}, up to {limit} tokens a request")

    async def _watch_steps(self, engine: Engine) -> None:
        """A device that hangs leaves the process alive and answering, so only progress tells."""
        timeout_s = self.config.step_timeout
        while (began := engine.step_began_at) is None or time.monotonic() - began < timeout_s:  # noqa: ASYNC110
            await asyncio.sleep(min(1, timeout_s / 4))
        self._fail(
            Refusal(
                f"One step has run for over {timeout_s:g} s, so the device is taken to be stuck. "
                "If it is only slow, lower --max-batch-prefill-tokens or raise --step-timeout."
            )
        )

    def _fail(self, error: BaseException) -> None:
        if self.failure.done():
            return
        if not isinstance(error, Refusal):
            log.error("The engine stopped", exc_info=error)
        self.phase, self.detail = Phase.FAILED, str(error)
        self.settled.set()
        self.failure.set_result(error)

    def _enter(self, phase: Phase, detail: str) -> None:
        if self.phase is not Phase.DRAINING:
            self.phase, self.detail = phase, detail
            log.info("%s: %s", phase.name.replace("_", " ").capitalize(), detail)
        if phase in (Phase.READY, Phase.DRAINING):
            self.settled.set()
