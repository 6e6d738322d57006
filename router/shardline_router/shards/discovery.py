"""Follow the addresses that one --shard stands for."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

log = logging.getLogger(__name__)

RESOLVE_EVERY_S = 1


def dns_name(address: str) -> str | None:
    """None for an IP address or a Unix socket."""
    if address.startswith("unix://"):
        return None
    host = address.rpartition(":")[0].strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host
    return None


async def follow(address: str) -> AsyncIterator[set[str]]:
    """Yields the whole set at each look-up. One that fails yields nothing, so the last stands."""
    if (name := dns_name(address)) is None:
        yield {address}
        return
    loop, port, is_failing = asyncio.get_running_loop(), address.rpartition(":")[2], False
    resolver = ThreadPoolExecutor(1, "resolver")  # its own, since a look-up can block for long
    while True:
        try:
            hosts = await loop.run_in_executor(resolver, _resolve, name)
        except (OSError, UnicodeError) as error:
            if not is_failing:
                log.warning(
                    "Cannot resolve %s (%s). Trying on, and keeping any shards that it gave. If no "
                    "shard is on its way, check --shard.",
                    name,
                    error,
                )
            is_failing = True
        else:
            is_failing = False
            yield {f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts}
        await asyncio.sleep(RESOLVE_EVERY_S)


def _resolve(name: str) -> set[str]:
    return {str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
