"""How a shard is dialled, with or without TLS, and what a failure to connect means."""

import re
from pathlib import Path

import grpc

from shardline_proto import keepalive
from shardline_router.config import RouterConfig

_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", -1),  # a scored prompt's output can be tens of megabytes
    *keepalive.ROUTER_OPTIONS,  # after a cut, dial again rather than wait out TCP's back-off
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for the Hub is not the way to a shard
]
# gRPC gives every failure to connect one status code, so only its words tell them apart.
_NOBODY_LISTENS = re.compile("Connection refused|No such file")
_TURNED_AWAY = re.compile("(?i)ssl|tls|verif|peer name|socket closed|reset by|broken pipe|end of")


def read_credentials(config: RouterConfig) -> grpc.ChannelCredentials | None:
    if config.shard_tls_ca is None:
        return None
    paths = (config.shard_tls_ca, config.shard_tls_key, config.shard_tls_cert)
    return grpc.ssl_channel_credentials(*(Path(p).read_bytes() if p else None for p in paths))


def open_channel(
    address: str, credentials: grpc.ChannelCredentials | None, tls_name: str | None
) -> grpc.aio.Channel:
    """Without `tls_name`, the shard's certificate must name the host in `address`."""
    if credentials is None:
        return grpc.aio.insecure_channel(address, _OPTIONS)
    naming = [("grpc.ssl_target_name_override", tls_name)] if tls_name else []
    return grpc.aio.secure_channel(address, credentials, [*_OPTIONS, *naming])


def is_not_up(error: grpc.aio.AioRpcError) -> bool:
    return bool(_NOBODY_LISTENS.search(error.details() or ""))


def explain(error: grpc.aio.AioRpcError, config: RouterConfig) -> str:
    """gRPC's words and, if the two ends may disagree about TLS, what to check."""
    details = error.details() or error.code().name
    _, is_connecting, cause = details.partition("last error: ")
    if is_not_up(error) or not _TURNED_AWAY.search(cause if is_connecting else details):
        return details
    if config.shard_tls_ca is None:
        return f"{details}. If the shard has --tls-cert, give --shard-tls-ca."
    client = (
        "Its --tls-client-ca, if it has one, must have signed --shard-tls-cert."
        if config.shard_tls_cert
        else "If it has --tls-client-ca, give --shard-tls-cert and --shard-tls-key."
    )
    return (
        f"{details}. The shard needs a current --tls-cert that --shard-tls-ca has signed, for the "
        f"name that is dialled or --shard-tls-name. {client}"
    )
