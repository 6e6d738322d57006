"""Run a shard or a router in this process."""

import asyncio
import logging
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import NoReturn

import uvloop

from shardline.report import log_effective
from shardline_proto.telemetry.tracing import start_tracing, stop_tracing
from shardline_router.config import RouterConfig
from shardline_router.errors import CannotStart
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint import partials

log = logging.getLogger(__name__)

PULSE_S = 1
SHARD_LIBRARIES = ("torch", "numpy", "safetensors", "huggingface_hub", "psutil", "transformers")

Job = Callable[[asyncio.Event], Awaitable[None]]  # runs until it is done, or the event is set


def run_role(
    config: RouterConfig | ShardConfig,
    report_failure: Callable[[str], None],
    report_ready: Callable[[], None] = lambda: None,
    report_alive: Callable[[], None] = lambda: None,
    job: Job | None = None,  # what a shard's first node does in place of serving
) -> NoReturn:
    """Serve until SIGTERM or SIGINT, and end the process. Only this role's code is imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its errors in our own words
    _allow_open_files()

    def pulse() -> None:
        report_alive()
        asyncio.get_running_loop().call_later(PULSE_S, pulse)

    async def main() -> NoReturn:
        pulse()
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        failure = None
        try:
            log_effective(config)
            if config.otlp_endpoint:
                role = "router" if isinstance(config, RouterConfig) else "shard"
                start_tracing(config.otlp_endpoint, config.otlp_service_name, role)
            await _entry_point(config, report_ready, job)(stop)
        except (Refusal, CannotStart) as error:
            failure = str(error)
        except BaseException as error:
            log.exception("Stopped by an unexpected error")
            failure = f"{type(error).__name__}: {error}"
        stop_tracing()  # first, since the cause of a failure is the last line of the log
        if failure is not None:
            report_failure(failure)
        _exit(int(failure is not None))

    uvloop.run(main())


def require_shard_libraries() -> None:
    if missing := [name for name in SHARD_LIBRARIES if find_spec(name) is None]:
        raise Refusal(
            f"This needs {', '.join(missing)}. Install Shardline with its `shard` extra: "
            'pip install ".[shard]"'
        )


def _allow_open_files() -> None:
    """Each caller takes one. The usual soft limit of 1,024 is for programs that use `select`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _entry_point(
    config: RouterConfig | ShardConfig, report_ready: Callable[[], None], job: Job | None
) -> Job:
    if isinstance(config, RouterConfig):
        from shardline_router.app import run_router

        return partial(run_router, config)
    require_shard_libraries()
    if config.node_rank:
        from shardline_shard.ranks.node import run_node

        return partial(run_node, config, report_ready)
    from shardline_shard.service.server import run_shard

    return job or partial(run_shard, config, report_ready)


def _exit(status: int) -> NoReturn:
    # A normal exit would wait for a download in progress, or free memory under a running kernel.
    partials.remove_own()
    logging.shutdown()
    os._exit(status)
