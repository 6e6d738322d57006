"""What ranks tell one another, apart from tensors. Nothing here can run code when it is read."""

import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

import msgspec
from msgspec import Struct

from shardline_shard.base.plan import Step

MAX_MESSAGE_BYTES = 2**26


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
    """A rank is alive. One that sticks falls behind the others in `progress`."""

    rank: int
    progress: int


class Ready(Struct, tag=True):
    """The shard has passed its self-check."""


class Leaving(Struct, tag=True):
    """A node has been told to stop, so the shard should drain."""


class End(Struct, tag=True):
    """The group is over. There is no cause if it drained."""

    cause: str | None


Message = Hello | Meet | Step | Pulse | Ready | Leaving | End

_decode = msgspec.msgpack.Decoder(Message).decode


class Link:
    """Messages in order, over a connected socket. Any thread may send."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._connection = Connection(connected.dup().detach())
        self._sending = threading.Lock()

    def send(self, message: Message | bytes) -> None:
        """A broken link is reported by whoever reads it."""
        data = message if isinstance(message, bytes) else encode(message)
        with self._sending:
            try:
                self._connection.send_bytes(data)
            except OSError:
                return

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


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)
