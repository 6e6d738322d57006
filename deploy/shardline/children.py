"""The supervisor's hold on one child process: start it, hear it, and stop it."""

import asyncio
import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from shardline.child import PULSE, READY, Orders
from shardline.roles import PULSE_S
from shardline_shard.ranks.processes import explain_exit

SILENCE_S = 30  # a child that sends no pulse for this long is frozen


class Child:
    def __init__(self, process: asyncio.subprocess.Process, lifeline: socket.socket) -> None:
        self.ready_at: float | None = None
        self._process = process
        self._lifeline = lifeline
        self._reported = b""

    @classmethod
    async def start(cls, orders: Orders) -> "Child":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                # By its path, since -m would import from the working folder.
                *(sys.executable, Path(__file__).with_name("child.py"), orders.name),
                stdin=theirs.fileno(),
                env={**os.environ, **orders.variables},
                start_new_session=True,  # Ctrl-C reaches only us, so that we can stop them in order
            )
        with suppress(OSError):  # it has ended already, and `wait` will say how
            ours.sendall(pickle.dumps((orders, os.getpid())))
        return cls(process, ours)

    async def wait(self, start_silence_s: float) -> str:
        """Until the process has ended; a frozen one is killed. Returns the cause."""
        exits, silence_s = asyncio.create_task(self._process.wait()), 0
        while not exits.done():
            await asyncio.wait([exits], timeout=PULSE_S)
            # Time is counted in turns, so that a pause of the whole host accuses nobody.
            silence_s = 0 if self._hear() else silence_s + PULSE_S
            if silence_s > (limit_s := max(SILENCE_S, 0 if self.ready_at else start_silence_s)):
                self._reported = f"it gave no sign of life for {limit_s:g} s.".encode()
                self.send(signal.SIGKILL)
        self._lifeline.close()
        return self._reported.decode(errors="replace") or explain_exit(exits.result())

    async def stop(self, timeout_s: float) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.send(number)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._process.wait(), timeout_s)

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    def _hear(self) -> bool:
        try:
            data = self._lifeline.recv(2**16, socket.MSG_DONTWAIT)
        except OSError:
            return False
        if READY in data:
            self.ready_at = time.monotonic()
        self._reported += data.translate(None, PULSE + READY)
        return bool(data)
