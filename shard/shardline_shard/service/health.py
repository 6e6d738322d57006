"""grpc.health.v1. The library's servicer cannot change its answer while a watcher does not read."""

from collections.abc import AsyncIterator, Collection

from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from shardline_shard.service.lifecycle import Lifecycle
from shardline_shard.service.statuses import Abort


class Health(HealthServicer):
    def __init__(self, shard: Lifecycle, names: Collection[str]) -> None:
        self._shard = shard
        self._names = names

    async def Check(self, request: HealthCheckRequest, context: object) -> HealthCheckResponse:
        if request.service not in self._names:
            raise Abort(StatusCode.NOT_FOUND, "No such service. Leave out `service`.")
        return self._answer(request)

    async def Watch(
        self, request: HealthCheckRequest, context: object
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            changed = self._shard.changed
            if (answer := self._answer(request)) != last:
                yield (last := answer)
            await changed.wait()

    def _answer(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._names:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        states = HealthCheckResponse
        return states(status=states.SERVING if self._shard.is_ready else states.NOT_SERVING)
