"""The `shardline` command."""

import asyncio
import logging
import os
import signal
import sys
from functools import partial
from typing import Any

from shardline.arguments import UsageError, log_settings, make_config, parse
from shardline.check import check
from shardline.commands import COMMANDS
from shardline.init import leave_process_one
from shardline.layout import Layout, lay_out
from shardline.roles import Job, run_role
from shardline.supervisor import supervise
from shardline_proto.telemetry.logs import start_logging
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.folder import temporary_folder

log = logging.getLogger(__name__)


def main() -> int:
    leave_process_one()
    role = next((word for word in sys.argv[1:] if word in COMMANDS), "")
    start_logging(role, **log_settings(sys.argv[1:], os.environ))
    try:
        return _run(*parse(sys.argv[1:], os.environ))
    except UsageError as error:
        print(f"shardline: error: {error}", file=sys.stderr)
        return 2
    except Refusal as refusal:
        log.error("%s", refusal)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(command: str, given: dict[str, Any]) -> int:
    if command == "health":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its errors in our own words
        from shardline.health import probe  # here, so that `serve` itself loads no gRPC

        return asyncio.run(probe(make_config(RouterConfig, given), live=given["live"]))
    if command in ("batch", "chat", "bench"):
        return asyncio.run(_call(command, given))
    report_failure = partial(log.error, "%s")
    if command == "router":
        return run_role(make_config(RouterConfig, given), report_failure)
    config = make_config(ShardConfig, given)
    if command == "check":
        _look_for_temporary_folder(is_needed=False)
        return check(config, given["instance"], os.environ, as_json=given["json"])

    layout = lay_out(config, os.environ)
    if any(layout.variables):
        log.info("Layout: %s", layout.summary)
    _look_for_temporary_folder(is_needed=command != "shard" or layout.config.kind.static_shapes)
    if command == "serve":
        return asyncio.run(supervise(given, layout))
    os.environ.update(layout.variables[0])  # this process is the first replica's first rank
    return run_role(layout.config, report_failure, job=_job(command, layout))


async def _call(command: str, given: dict[str, Any]) -> int:
    """A signal ends the work in good order, and so the server that it may have started."""
    from aiohttp import ClientError

    from shardline.callers import batch, bench, chat, servers

    run = {"batch": batch.run_batch, "chat": chat.run_chat, "bench": bench.run_bench}[command]
    work = asyncio.create_task(run({"log_level": servers.NO_LINE_FOR_EACH} | given))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    try:
        await work
    except asyncio.CancelledError:
        return 128 + signal.SIGINT
    except servers.RequestFailed as error:
        raise Refusal(str(error)) from None
    except (ClientError, asyncio.TimeoutError) as error:
        raise Refusal(f"The server cannot be reached: {error}") from None
    return 0


def _look_for_temporary_folder(*, is_needed: bool) -> None:
    """Otherwise a library finds out, perhaps after the weights have loaded, and gives no remedy."""
    try:
        temporary_folder()
    except Refusal as refusal:
        if is_needed:
            raise
        log.warning("%s Until then, transformers and Triton cannot run.", refusal)


def _job(command: str, layout: Layout) -> Job | None:
    if command == "verify":
        from shardline.verify import verify

        return partial(verify, layout)
    if command == "compile":
        from shardline.compiling import fill_cache

        return partial(fill_cache, layout)
    return None
