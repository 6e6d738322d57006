"""Bound the sockets and the memory that callers hold, without making any caller wait for another.

When either runs out, whoever has held it the longest gives way. A prompt caller is never that one,
however many slow ones there are. Requests that are generating have their own limit, and hold none.
"""

import resource
from typing import Protocol

from shardline_router.errors import Overloaded, RouterError

MIN_BYTES = 2**27
NUM_FULL_BODIES = 64  # that fit, if --payload-limit is raised
MAX_CONNECTIONS = 2**15
OWN_FILES = 128  # for shards, grammar trials and the like


class Guest(Protocol):
    def turn_away(self, error: RouterError) -> None: ...

    def hang_up(self) -> None: ...


class Room:
    def __init__(self, payload_limit: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max(MIN_BYTES, NUM_FULL_BODIES * payload_limit)
        # A connection that is being sent a file has that open as well.
        num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_guests = min(MAX_CONNECTIONS, max(num_files - OWN_FILES, OWN_FILES) // 2)
        # Both have the oldest first.
        self._guests: dict[Guest, None] = {}
        self._held: dict[Guest, int] = {}

    def enter(self, guest: Guest) -> None:
        """As the newest, and holding nothing."""
        self.leave(guest)
        if len(self._guests) >= self._max_guests:
            self.leave(oldest := next(iter(self._guests)))
            oldest.hang_up()
        self._guests[guest] = None

    def hold(self, guest: Guest, num_bytes: int) -> None:
        """In place of what it held. One guest alone may pass the limit, or it could never fit."""
        if guest not in self._guests:
            return
        self.num_bytes += num_bytes - self._held.get(guest, 0)
        self._held[guest] = num_bytes
        if not num_bytes:
            del self._held[guest]
        while self.num_bytes > self._max_bytes and len(self._held) > 1:
            self.leave(oldest := next(iter(self._held)))
            oldest.turn_away(
                Overloaded("it is out of room for bodies, and this was the oldest. Try again.")
            )

    def leave(self, guest: Guest) -> None:
        self._guests.pop(guest, None)
        self.num_bytes -= self._held.pop(guest, 0)
