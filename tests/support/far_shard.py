"""A router with two shards, one of them at the far end of a cable."""

import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.network import Host, two_hosts
from tests.support.processes import Http, Shard
from tests.support.traffic import wait_for_shards

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Layout:
    router: Http
    near: Shard
    far: Shard  # only the router can call it
    far_host: Host

    def far_has_requests(self):
        running = self.router.gauges()["tgi_batch_current_size"]
        return running > self.near.describe().status.num_requests


@contextmanager
def near_and_far_shards(model, *far_flags):
    """The calling thread is on the router's host meanwhile."""
    with two_hosts() as (home, away), tempfile.TemporaryDirectory() as folder:
        there = {"listen": f"{away.address}:0", "env": ONE_THREAD}
        there["command"] = (*away.command, sys.executable, "-m", "shardline")
        with (
            Shard(model, *far_flags, **there) as far,
            Shard(model, listen=f"unix://{folder}/near", env=ONE_THREAD) as near,
            home.entered(),
            Http("router", "--shard", far.address, "--shard", near.address) as router,
        ):
            far.wait_for_log("Ready: ")  # fails at once, with the cause, if it has ended
            wait_for_shards(router, 2)
            yield Layout(router, near, far, away)
