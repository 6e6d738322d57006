"""A process that `serve` starts. Its standard input is a socket to the supervisor.

Its orders come down that socket, so no secret is on a command line. Back up it go a pulse, READY
when a shard is, and the cause of a failure. The kernel ends the child when the supervisor ends.
"""

import os
import pickle
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardline.roles import run_role
from shardline_proto.telemetry.logs import start_logging
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from shardline_shard.ranks.processes import die_with_parent

PULSE, READY = b"\0", b"\1"


@dataclass(frozen=True)
class Orders:
    name: str  # for `ps` and the log
    config: RouterConfig | ShardConfig
    cores: set[int] | None = None
    variables: Mapping[str, str] = field(default_factory=dict)


def main() -> None:
    lifeline = socket.socket(fileno=0)
    orders, supervisor_id = pickle.load(lifeline.makefile("rb"))
    die_with_parent(supervisor_id)
    start_logging(orders.name, orders.config.log_level, orders.config.json_output)
    if orders.cores:
        os.sched_setaffinity(0, orders.cores)
    run_role(
        orders.config,
        report_failure=lambda cause: lifeline.sendall(cause.encode(errors="replace")[:16384]),
        report_ready=lambda: lifeline.sendall(READY),
        report_alive=lambda: lifeline.sendall(PULSE),
    )


if __name__ == "__main__":
    main()
