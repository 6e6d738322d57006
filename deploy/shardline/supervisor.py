"""`shardline serve`: start a shard and a router, restart the shard, and stop both in order."""

import asyncio
import logging
import pickle
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline.arguments import make_config
from shardline.child import READY
from shardline_router.config import RouterConfig
from shardline_shard.config import ShardConfig

log = logging.getLogger(__name__)

EXIT_GRACE_S = 2  # beyond its drain, for a process to close its sockets and exit
RESTART_DELAYS_S = (0, 1, 2, 4)  # after each failure in a row; one more ends the server
STEADY_S = 60  # a shard that became ready, and ran for this long, begins the count again


@dataclass(frozen=True)
class Child:
    role: str
    process: asyncio.subprocess.Process
    lifeline: socket.socket
    started_at: float = field(default_factory=time.monotonic)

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

    @property
    def was_ready(self) -> bool:
        return self._reported().startswith(READY)

    def _reported(self) -> bytes:
        with suppress(OSError):
            return self.lifeline.recv(2**16, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        return b""

    def cause(self) -> str:
        """Why the process, which has ended, did so."""
        if reported := self._reported().removeprefix(READY):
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
    is_plain = re.fullmatch(r"[\w./-]{1,70}", tempfile.gettempdir(), re.ASCII)
    parent = tempfile.gettempdir() if is_plain else "/tmp"

    # The folder is ours alone, so other users cannot reach the shard and two servers never collide.
    with tempfile.TemporaryDirectory(prefix="shardline-", dir=parent) as folder:
        address = f"unix://{folder}/shard"
        router_config = make_config(RouterConfig, {**given, "shard": (address,)})
        shard_config = make_config(ShardConfig, {**given, "listen": address})
        children.append(await Child.start("router", router_config))
        children.append(await Child.start("shard", shard_config))

        failed = await _keep_running(children, shard_config, told_to_stop)

        # The router drains first, so whatever the shard still holds after that has no client.
        router, shard = children
        await router.stop(router_config.graceful_termination_timeout + EXIT_GRACE_S)
        await shard.stop(EXIT_GRACE_S)

    if failed:
        log.error("The %s failed: %s", failed.role, failed.cause())
        return 1
    log.info("Stopped")
    return 0


async def _keep_running(
    children: list[Child], config: ShardConfig, told_to_stop: asyncio.Event
) -> Child | None:
    """Until told to stop, or until a child fails for good; that one is returned."""
    router, has_been_ready, delays = children[0], False, list(RESTART_DELAYS_S)
    ending = [asyncio.create_task(each) for each in (told_to_stop.wait(), router.process.wait())]
    while True:
        shard = children[1]
        exits = asyncio.create_task(shard.process.wait())
        await asyncio.wait([*ending, exits], return_when=asyncio.FIRST_COMPLETED)
        if any(task.done() for task in ending):
            return None if told_to_stop.is_set() else router
        has_been_ready |= shard.was_ready
        if shard.was_ready and time.monotonic() - shard.started_at > STEADY_S:
            delays = list(RESTART_DELAYS_S)
        if not (has_been_ready and delays):
            return shard
        log.warning("Restarting the shard in %d s, after this: %s", delays[0], shard.cause())
        done, _ = await asyncio.wait(
            ending, timeout=delays.pop(0), return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            shard.lifeline.close()
            children[1] = await Child.start("shard", config)
