"""`shardline serve`: start shards and a router, restart the shards, and stop all in order."""

import asyncio
import logging
import os
import re
import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline.arguments import make_config
from shardline.child import Orders
from shardline.children import Child
from shardline.layout import Layout, divide_cores
from shardline.roles import require_shard_libraries
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.folder import temporary_folder

log = logging.getLogger(__name__)

EXIT_GRACE_S = 2  # beyond its drain, for a process to close its sockets and exit
RESTART_DELAYS_S = (0, 1, 2, 4)  # after each failure in a row; one more ends the server
STEADY_S = 60  # a shard that has been ready for this long begins the count again


async def supervise(given: Mapping[str, Any], layout: Layout) -> int:
    """Returns the exit status. The cause of a failure is the last line of the log."""
    supervisor = Supervisor(layout.config)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, supervisor.stop, number)
    with socket_folder() as folder:
        failure = await supervisor.run(orders_for(given, layout, folder))
    if failure:
        log.error("%s", failure)
        return 1
    log.info("Stopped")
    return 0


def orders_for(given: Mapping[str, Any], layout: Layout, folder: str) -> list[Orders]:
    config, allowed = layout.config, os.sched_getaffinity(0)
    # Replicas that compute elsewhere can do with sharing CPUs.
    shares = config.device != "cpu" and config.replicas > len(allowed)
    cores = [allowed] * config.replicas if shares else divide_cores(allowed, config.replicas)
    names = [f"shard-{i}" for i in range(config.replicas)] if config.replicas > 1 else ["shard"]
    shared, kept = _shared_memory(config), f"{folder}/adapters"
    addresses = tuple(f"unix://{folder}/{name}" for name in names)
    shards = [
        Orders(name, replace(config, listen=address, keep_folder=kept), own, variables | shared)
        for name, address, own, variables in zip(
            names, addresses, cores, layout.variables, strict=True
        )
    ]
    own = {"shard": addresses, "owns_shards": True}
    router = Orders("router", make_config(RouterConfig, {**given, **own}))
    return shards if config.node_rank else [router, *shards]  # only node 0 takes requests


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """It is ours alone, so other users cannot reach a shard and two servers never collide."""
    usual = str(temporary_folder())
    # A socket's path must be short, and gRPC reads it as a URL.
    parent = usual if re.fullmatch(r"[\w./-]{1,70}", usual, re.ASCII) else "/tmp"
    try:
        return tempfile.TemporaryDirectory(prefix="shardline-", dir=parent)
    except OSError as error:
        raise Refusal(
            f"The shards' sockets cannot be made in {parent} ({error.strerror}). Set TMPDIR to a "
            "writable folder whose path is at most 70 letters, digits, dots, dashes and slashes."
        ) from None


def _shared_memory(config: ShardConfig) -> dict[str, str]:
    """Measured here, since a replica cannot tell how much the others have still to load."""
    if config.device != "cpu" or config.replicas == 1:
        return {}
    require_shard_libraries()
    from shardline_shard.base.host import SHARED_MEMORY_VARIABLE, free_memory_bytes

    return {SHARED_MEMORY_VARIABLE: str(free_memory_bytes())}


class Supervisor:
    def __init__(self, config: ShardConfig) -> None:
        self._config = config
        self._children: dict[str, Child] = {}
        self._told_to_stop = asyncio.Event()

    async def run(self, all_orders: list[Orders]) -> str | None:
        """Until told to stop, or until a child fails for good. Returns the failure."""
        for orders in all_orders:
            self._children[orders.name] = await Child.start(orders)

        keepers = [asyncio.create_task(self._keep_running(orders)) for orders in all_orders]
        stopping = asyncio.create_task(self._told_to_stop.wait())
        done, _ = await asyncio.wait([stopping, *keepers], return_when=asyncio.FIRST_COMPLETED)
        failure = None if stopping.done() else next(k.result() for k in keepers if k in done)
        for keeper in keepers:
            keeper.cancel()

        # The router drains first, so whatever the shards still hold after that has no client.
        drain_s = self._config.graceful_termination_timeout + EXIT_GRACE_S
        if router := self._children.get("router"):
            await router.stop(drain_s)
        shards = [child for child in self._children.values() if child is not router]
        await asyncio.gather(*(shard.stop(EXIT_GRACE_S if router else drain_s) for shard in shards))
        return failure

    def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        if self._told_to_stop.is_set() and number is signal.SIGINT:  # a second Ctrl-C
            for child in self._children.values():
                child.send(signal.SIGKILL)
        self._told_to_stop.set()

    async def _keep_running(self, orders: Orders) -> str:
        """Returns the failure once there is no point in starting the child again."""
        is_shard = isinstance(orders.config, ShardConfig)
        has_been_ready, delays = False, list(RESTART_DELAYS_S)
        while True:
            child = self._children[orders.name]
            cause = await child.wait(self._config.start_silence_s if is_shard else 0)
            if child.ready_at:
                has_been_ready = True
                if time.monotonic() - child.ready_at > STEADY_S:
                    delays = list(RESTART_DELAYS_S)
            if not (is_shard and has_been_ready and delays):
                return f"The {orders.name} failed: {cause}"
            log.warning("Restarting the %s in %d s, after this: %s", orders.name, delays[0], cause)
            await asyncio.sleep(delays.pop(0))
            self._children[orders.name] = await Child.start(orders)
