"""Listen, serve until told to stop or the engine fails, and close."""

import asyncio
import logging
import socket
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from shardline_proto import (
    keepalive,
    shard_pb2,
    shard_pb2_grpc,
    tgi_pb2,
    tgi_v2_pb2_grpc,
    tgi_v3_pb2_grpc,
)
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.phases import Phase
from shardline_shard.service.callers import SPARE_CALLS
from shardline_shard.service.gate import Gate
from shardline_shard.service.health import Health
from shardline_shard.service.lifecycle import Lifecycle
from shardline_shard.service.messages import MAX_MESSAGE_BYTES
from shardline_shard.service.servicer import Servicer
from shardline_shard.service.tgi.servicer import TgiServicer

log = logging.getLogger(__name__)

SERVICE_NAME = shard_pb2.DESCRIPTOR.services_by_name["Shard"].full_name
TGI_SERVICES = {2: tgi_v2_pb2_grpc, 3: tgi_v3_pb2_grpc}
CLOSE_GRACE_S = 0.5  # for replies that are on their way
MAX_CALLS = 16384  # of all callers together; more if one alone could take a quarter
HANDSHAKE_TIMEOUT_MS = 20_000
IDLE_TIMEOUT_MS = 60_000  # for a TCP connection that has no call
OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second shard on the same port would take half the callers
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_TIMEOUT_MS),
    *keepalive.SHARD_OPTIONS,
]


async def run_shard(config: ShardConfig, on_ready: Callable[[], None], stop: asyncio.Event) -> None:
    """Returns after `stop` and a drain. Raises what ended the shard, if anything else did."""
    shard = Lifecycle(config, stop)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
    # TGI's router retries no call, so its socket is never closed under it.
    is_unix = config.listen.startswith("unix://")
    server = grpc.aio.server(
        options=OPTIONS + ([] if is_unix else [("grpc.max_connection_idle_ms", IDLE_TIMEOUT_MS)]),
        interceptors=[Gate(config)],
        maximum_concurrent_rpcs=min(
            max(MAX_CALLS, 4 * (config.requests_per_caller + SPARE_CALLS)), 2**31 - 1
        ),
    )
    address = _bind(server, config.listen, _credentials(config))
    servicer = Servicer(shard)
    shard_pb2_grpc.add_ShardServicer_to_server(servicer, server)
    for version, stubs in TGI_SERVICES.items():
        adapter = TgiServicer(shard, version, address, servicer)
        stubs.add_TextGenerationServiceServicer_to_server(adapter, server)
    health_pb2_grpc.add_HealthServicer_to_server(Health(shard, ("", SERVICE_NAME)), server)
    _enable_reflection(server)

    async def follow_start() -> None:
        await shard.settled.wait()
        if shard.phase is Phase.READY:
            on_ready()

    async def drain_when_told() -> None:
        await stop.wait()
        await shard.drain()

    log.info("Listening on %s", address)
    await server.start()
    shard.start()
    following, draining = map(asyncio.create_task, (follow_start(), drain_when_told()))
    endings: list[asyncio.Future[Any]] = [draining, shard.failure]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    await following
    await server.stop(CLOSE_GRACE_S)
    shard.close()
    if shard.failure.done():
        raise shard.failure.result()


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each reply whose caller leaves before taking it."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def _enable_reflection(server: grpc.aio.Server) -> None:
    """From a pool of its own, which leaves TGI's service names free in the global one."""
    pool = DescriptorPool()
    for module in (shard_pb2, tgi_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    described = files("shardline_proto").joinpath("tgi_services.binpb").read_bytes()
    for file in FileDescriptorSet.FromString(described).file:
        pool.Add(file)
        names += [f"{file.package}.{service.name}" for service in file.service]
    reflection.enable_server_reflection(names, server, pool)


def _credentials(config: ShardConfig) -> grpc.ServerCredentials | None:
    if not (config.tls_cert and config.tls_key):
        return None
    pair = Path(config.tls_key).read_bytes(), Path(config.tls_cert).read_bytes()
    client_ca = Path(config.tls_client_ca).read_bytes() if config.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=bool(client_ca))


def _bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None) -> str:
    """Returns the address, with the port that was chosen if it asked for port 0."""
    is_unix = address.startswith("unix://")
    if is_unix:
        # gRPC would replace the socket of a running shard without a word.
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("unix://")) == 0:
                raise Refusal(f"Another server is listening on {address}. Change --listen.")
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        fault = (
            "its folder is missing or read-only" if is_unix else "it is in use or not this host's"
        )
        also = (
            " If that is not so, gRPC cannot use --tls-key: give an RSA or P-256 key."
            if tls
            else ""
        )
        raise Refusal(f"Cannot listen on {address}: {fault}. Change --listen.{also}") from None
    return address if is_unix else f"{address.rpartition(':')[0]}:{port}"
