"""A process that `serve` starts. Its standard input is a socket to the supervisor.

The config comes down that socket, so no secret is on a command line. Back up it go READY, when a
shard is, and the cause of a failure. When the socket closes, the child ends too.
"""

import os
import pickle
import socket
import sys
import threading

from shardline.logs import start_logging
from shardline.roles import run_role

READY = b"\0"


def main() -> None:
    start_logging(sys.argv[1])
    lifeline = socket.socket(fileno=0)
    config = pickle.load(lifeline.makefile("rb"))

    def exit_with_supervisor() -> None:
        try:
            lifeline.recv(1)
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_supervisor, daemon=True).start()
    run_role(
        config,
        lambda cause: lifeline.sendall(cause.encode(errors="replace")[:16384]),
        lambda: lifeline.sendall(READY),
    )


if __name__ == "__main__":
    main()
