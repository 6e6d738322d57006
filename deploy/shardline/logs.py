"""One log format for every process."""

import logging
import sys


def start_logging(role: str) -> None:
    """Our own messages from INFO up, and those of libraries from WARNING up."""
    logging.basicConfig(
        stream=sys.stderr,
        format=f"%(asctime)s %(levelname)-7s {role:<8} %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    for package in ("shardline", "shardline_router", "shardline_shard"):
        logging.getLogger(package).setLevel(logging.INFO)
