"""The process of a rank other than 0: load a share of the model, and run the steps it is sent."""

import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading

from shardline_proto.telemetry.logs import start_logging
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.plan import Step
from shardline_shard.base.versions import Drop, Load
from shardline_shard.ranks.messages import End, Link, Meet, Pulse
from shardline_shard.ranks.processes import die_with_parent

log = logging.getLogger(__name__)


def main() -> None:
    # A signal to all processes at once must not end the ranks that rank 0 needs for its drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    config, rank, descriptor, parent_id = pickle.load(sys.stdin.buffer)
    die_with_parent(parent_id)
    start_logging(f"rank-{rank}", "error", config.json_output)  # rank 0 says the rest
    link, pulse = Link(socket.socket(fileno=descriptor)), Pulse(rank)
    threading.Thread(target=link.keep_sending, args=(pulse,), daemon=True).start()
    try:
        _follow(config, pulse, link)
    except Refusal as refusal:
        link.send(End(f"Rank {rank} failed: {refusal}"))
    except BaseException as error:
        log.exception("Stopped by an unexpected error")
        link.send(End(f"Rank {rank} failed: {type(error).__name__}: {error}"))
    os._exit(1)


def _follow(config: ShardConfig, pulse: Pulse, link: Link) -> None:
    gc.disable()  # as on rank 0, until the imports and the model can be frozen
    from shardline_shard.ranks.group import join
    from shardline_shard.startup.assembly import load_share

    if not isinstance(meet := link.receive(), Meet):
        return
    obey = load_share(config, join(config, pulse, meet), link.send)
    gc.collect()
    gc.freeze()
    gc.enable()
    for message in link:
        if isinstance(message, Step | Load | Drop):
            obey(message)


if __name__ == "__main__":
    main()
