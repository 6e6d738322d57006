"""What ranks tell one another, apart from tensors. Nothing here can run code when it is read."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec
from msgspec import Struct

from shardline_shard.base.plan import Step
from shardline_shard.base.versions import Drop, Load, Loaded

MAX_MESSAGE_BYTES = 2**26
PULSE_S = 0.5  # how often a rank says that it is alive


class Hello(Struct, tag=True):
    """A node's first word to rank 0."""

    node: int
    num_nodes: int
    num_ranks: int
    version: str


class Meet(Struct, tag=True):
    """Where torch.distributed's store listens, and the host's own address towards it."""

    host: str
    port: int
    own_address: str


class Pulse(Struct, tag=True):
    """A rank is alive, and has come so far. Each rank keeps one up to date."""

    rank: int
    # Counts each time that the rank reaches the others, and each time that it goes on. All ranks
    # pass the same points, so one that sticks is left behind.
    progress: int = 0


class Ready(Struct, tag=True):
    """The shard has passed its self-check."""


class Leaving(Struct, tag=True):
    """A node has been told to stop, so the shard should drain."""


class End(Struct, tag=True):
    """The group is over. There is no cause if it drained."""

    cause: str | None


Message = Hello | Meet | Step | Pulse | Ready | Leaving | End | Load | Loaded | Drop

_decode = msgspec.msgpack.Decoder(Message).decode


class Link:
    """Messages in order, over a connected socket. Any thread may send."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._connection = Connection(connected.dup().detach())
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        broadcast(message, [self])

    def keep_sending(self, pulse: Pulse) -> None:
        """For ever. The kernel of a frozen process keeps its connections alive."""
        while True:
            self.send(pulse)
            time.sleep(PULSE_S)

    def receive(self, most_bytes: int = MAX_MESSAGE_BYTES) -> Message | None:
        """None once the link has closed or broken, or if it carries something else."""
        try:
            message: Message = _decode(self._connection.recv_bytes(most_bytes))
        except (EOFError, OSError, ValueError):
            return None
        return message

    def has_news(self, timeout_s: float) -> bool:
        return self._connection.poll(timeout_s)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.receive, None)


def broadcast(message: Message, links: Iterable[Link]) -> None:
    """A broken link is reported by whoever reads it."""
    data = msgspec.msgpack.encode(message)
    for link in links:
        with link._sending, suppress(OSError):
            link._connection.send_bytes(data)
