"""The RPCs that change what a shard serves. shard.proto says what each promises."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.errors import Refusal
from shardline_shard.service.lifecycle import Lifecycle
from shardline_shard.service.messages import model_message
from shardline_shard.service.statuses import Abort, invalid, limit_list, require_serving
from shardline_shard.startup.loaded import LoadedModel
from shardline_shard.startup.versions import Catalog, Source

if TYPE_CHECKING:
    from shardline_shard.startup.updating import Updater

log = logging.getLogger(__name__)

TIDY_S = 5
MOST_ADAPTERS = 1024
MOST_CATALOG_BYTES = 2**20  # Describe must stay within what a client accepts


class Updates:
    def __init__(self, shard: Lifecycle) -> None:
        self._shard = shard
        self._thread = ThreadPoolExecutor(1, "updates")
        self._tidying: asyncio.Task[None] | None = None

    async def Stage(self, request: pb.StageRequest, context: object) -> pb.Version:
        _, updater = self._updating()
        if not request.path:
            raise invalid("Give a path.")
        given, limit_s = (
            (request.path, request.is_adapter, request.id),
            self._shard.config.start_timeout,
        )
        work = asyncio.get_running_loop().run_in_executor(self._thread, updater.stage, *given)
        try:
            return pb.Version(id=await asyncio.wait_for(work, limit_s), path=request.path)
        except asyncio.TimeoutError:
            cause = f"Loading and checking it took over {limit_s:g} s, which is --start-timeout."
            raise Abort(StatusCode.DEADLINE_EXCEEDED, cause) from None
        except Refusal as refusal:
            log.warning("Refused an update: %r", str(refusal))
            raise invalid(str(refusal)[:2000]) from None
        except Exception as error:  # such as a GPU with no room for it
            log.exception("An update failed")
            raise Abort(StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:2000]) from None

    async def Publish(self, request: pb.Catalog, context: object) -> pb.Model:
        model, _ = self._updating()
        limit_list("adapters", request.adapters, MOST_ADAPTERS)
        if request.ByteSize() > MOST_CATALOG_BYTES:
            raise invalid(f"A catalog can have {MOST_CATALOG_BYTES} bytes at most.")
        if taken := request.adapters.keys() & {"", "tgi", model.id}:
            raise invalid(f"In a request, {taken.pop()!r} means the base model.")
        adapters = {
            name: Source(own.id, own.path) for name, own in sorted(request.adapters.items())
        }
        weights, before = Source(request.weights.id, request.weights.path), model.versions.served
        try:
            model.versions.publish(Catalog(request.number, weights, (*request.replaces,), adapters))
        except Refusal as refusal:
            raise Abort(StatusCode.ABORTED, str(refusal)) from None
        now = model.versions.served
        if now.weights != before.weights:
            log.info("The weights are now version %s", now.weights)
        for name in sorted(dict(now.adapters.items() ^ before.adapters.items())):
            own = now.adapters.get(name)
            log.info("The adapter %r is now %s", name, f"version {own}" if own else "unloaded")
        return model_message(model)

    async def ResetPrefixCache(self, request: pb.Empty, context: object) -> pb.Empty:
        self._updating()[0].engine.reset_prefix_cache()
        return pb.Empty()

    def _updating(self) -> tuple[LoadedModel, "Updater"]:
        model = require_serving(self._shard).model
        if (updater := model.updater) is None:
            raise Abort(StatusCode.FAILED_PRECONDITION, "It was started without --update-root.")
        self._tidying = self._tidying or asyncio.create_task(self._tidy_forever(updater))
        return model, updater

    async def _tidy_forever(self, updater: "Updater") -> None:
        while True:
            await asyncio.sleep(TIDY_S)
            await asyncio.get_running_loop().run_in_executor(self._thread, updater.tidy)
