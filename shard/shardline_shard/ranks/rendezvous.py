"""How the nodes of a shard that spans hosts find node 0, in whatever order they start."""

import ipaddress
import logging
import socket
import struct
import time
from collections.abc import Iterator
from importlib.metadata import version

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.ranks.messages import End, Hello, Link

log = logging.getLogger(__name__)

SILENCE_S = 10  # a rank or a node that is silent for this long is frozen or cut off
RETRY_S = 0.5
HELLO_BYTES = 1024


def accept_nodes(config: ShardConfig) -> Iterator[tuple[int, Link]]:
    """Each other node, as it arrives. The port closes once all have."""
    awaited = set(range(1, config.num_nodes))
    with _listen(config) as listener:
        log.info("Waiting on port %d for %d more node(s)", config.master_port, len(awaited))
        while awaited:
            link = Link(listener.accept()[0])
            # A probe or a stray client may connect, and say anything or nothing.
            _set_read_timeout(link.socket, 2)
            if not isinstance(hello := link.receive(HELLO_BYTES), Hello):
                continue
            _set_read_timeout(link.socket, 0)
            if fault := _disagreement(hello, _hello(config), awaited):
                link.send(End(fault))
                raise Refusal(fault)
            awaited.remove(hello.node)
            link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield hello.node, link


def reach_leader(config: ShardConfig) -> Link:
    address, deadline = (config.master_addr, config.master_port), config.start_timeout
    log.info("Joining node 0 at %s:%d", *address)
    began = time.monotonic()
    while True:
        try:
            connected = socket.create_connection(address, SILENCE_S)
            break
        except OSError as error:  # its name may not resolve yet, either
            if time.monotonic() - began > deadline:
                raise Refusal(
                    f"Node 0 did not answer at {address[0]}:{address[1]} in {deadline:g} s "
                    f"({error}). Check --master-addr and --master-port."
                ) from None
            time.sleep(RETRY_S)
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The ranks' pulses keep data in flight, so this ends a connection that has been cut.
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_S * 1000)
    link = Link(connected)
    link.send(_hello(config))
    return link


def _listen(config: ShardConfig) -> socket.socket:
    try:
        host = str(ipaddress.ip_address(config.master_addr or ""))
    except ValueError:  # a name, which may resolve differently here, or not yet
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    try:
        return socket.create_server(
            (host, config.master_port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        raise Refusal(
            f"Cannot listen for the other nodes: {error.strerror}. Check --master-addr, which "
            "must be node 0's own, and --master-port."
        ) from None


def _set_read_timeout(connected: socket.socket, seconds: int) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def _hello(config: ShardConfig) -> Hello:
    return Hello(config.node_rank, config.num_nodes, config.num_ranks, version("shardline"))


def _disagreement(theirs: Hello, ours: Hello, awaited: set[int]) -> str | None:
    for name, other, own in (
        ("--num-nodes", theirs.num_nodes, ours.num_nodes),
        ("--num-shard", theirs.num_ranks, ours.num_ranks),
        ("Shardline", theirs.version, ours.version),
    ):
        if other != own:
            return f"Node {theirs.node} has {name} {other!r}, and node 0 has {own!r}. Use one."
    if theirs.node not in awaited:
        return f"Two hosts have --node-rank {theirs.node}. Give each its own."
    return None
