"""The `shardline` command."""

import asyncio
import logging
import os
import sys
from typing import Any

from shardline.arguments import COMMANDS, UsageError, log_settings, make_config, parse
from shardline.check import check
from shardline.roles import run_role
from shardline.supervisor import supervise
from shardline_proto.telemetry.logs import start_logging
from shardline_router.config import RouterConfig
from shardline_shard.config import ShardConfig

log = logging.getLogger(__name__)


def main() -> int:
    role = next((word for word in sys.argv[1:] if word in COMMANDS), "")
    start_logging(role, **log_settings(sys.argv[1:], os.environ))
    try:
        return _run(*parse(sys.argv[1:], os.environ))
    except UsageError as error:
        print(f"shardline: error: {error}", file=sys.stderr)
        return 2


def _run(command: str, given: dict[str, Any]) -> int:
    if command == "health":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its errors in our own words
        from shardline.health import probe  # here, so that `serve` itself loads no gRPC

        return asyncio.run(probe(make_config(RouterConfig, given), live=given["live"]))
    if command == "check":
        return check(make_config(ShardConfig, given), as_json=given["json"])
    if command == "serve":
        return asyncio.run(supervise(given))
    config = (
        make_config(RouterConfig, given) if command == "router" else make_config(ShardConfig, given)
    )
    return run_role(config, lambda cause: log.error("%s", cause))
