"""`shardline serve`: start a shard and a router, and stop both when one ends or we are told to."""

import asyncio
import logging
import pickle
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline.arguments import make_config
from shardline_router.config import RouterConfig
from shardline_shard.config import ShardConfig

log = logging.getLogger(__name__)

EXIT_GRACE_S = 2  # beyond its drain, for a process to close its sockets and exit


@dataclass(frozen=True)
class Child:
    role: str
    process: asyncio.subprocess.Process
    lifeline: socket.socket

    @classmethod
    async def start(cls, role: str, config: RouterConfig | ShardConfig) -> "Child":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                # By its path, since -m would import from the working folder. The role is for `ps`.
                *(sys.executable, Path(__file__).with_name("child.py"), role),
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C reaches only us, so that we can stop them in order
            )
        ours.sendall(pickle.dumps(config))
        return cls(role, process, ours)

    async def stop(self, timeout_s: float) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.send(number)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.process.wait(), timeout_s)

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    def cause(self) -> str:
        """Why the process, which has ended, did so."""
        with suppress(OSError):
            if reported := self.lifeline.recv(2**16, socket.MSG_DONTWAIT):
                return reported.decode(errors="replace")
        status = self.process.returncode or 0
        if status == -signal.SIGKILL:
            return "it was killed (SIGKILL), which often means that memory ran out."
        if status < 0:
            return f"it was ended by a signal: {signal.strsignal(-status)}."
        return f"it exited with status {status}."


async def supervise(given: Mapping[str, Any]) -> int:
    """Returns the exit status. The cause of a failure is the last line of the log."""
    children: list[Child] = []
    told_to_stop = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        if told_to_stop.is_set() and number is signal.SIGINT:  # a second Ctrl-C
            for child in children:
                child.send(signal.SIGKILL)
        told_to_stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    # A socket's path must be short, and gRPC reads it as a URL.
    parent = (
        tempfile.gettempdir()
        if re.fullmatch(r"[\w./-]{1,70}", tempfile.gettempdir(), re.A)
        else "/tmp"
    )

    # The folder is ours alone, so other users cannot reach the shard and two servers never collide.
    with tempfile.TemporaryDirectory(prefix="shardline-", dir=parent) as folder:
        address = f"unix://{folder}/shard"
        router_config = make_config(RouterConfig, {**given, "shard": (address,)})
        shard_config = make_config(ShardConfig, {**given, "listen": address})
        children.append(await Child.start("router", router_config))
        children.append(await Child.start("shard", shard_config))

        endings = [told_to_stop.wait(), *(child.process.wait() for child in children)]
        waits = [asyncio.create_task(ending) for ending in endings]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        failed = None
        if not told_to_stop.is_set():
            failed = next(child for child in children if child.process.returncode is not None)

        # The router drains first, so whatever the shard still holds after that has no client.
        router, shard = children
        await router.stop(router_config.graceful_termination_timeout + EXIT_GRACE_S)
        await shard.stop(EXIT_GRACE_S)

    if failed:
        log.error("The %s failed: %s", failed.role, failed.cause())
        return 1
    log.info("Stopped")
    return 0
