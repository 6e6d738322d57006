"""Split a model over threads of this process, which is far quicker to start than over processes."""

import os
import queue
import sys
import threading
from contextlib import contextmanager, suppress

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.ranks.group import SplitGroup
from shardline_shard.startup.assembly import load_model, load_share


class ThreadGroup(SplitGroup):
    def __init__(self, rank, table, barrier, inboxes):
        self.share = Share(rank, len(table))
        self._table, self._barrier, self._inboxes = table, barrier, inboxes

    def announce(self, step):
        for inbox in self._inboxes[1:]:
            inbox.put(step)

    def answers_to(self, order):
        return [self._inboxes[0].get(timeout=60) for _ in self._inboxes[1:]]

    def gather(self, x):
        return torch.cat([*self._all_gather(x)], dim=1)

    def _all_gather(self, x):
        self._table[self.share.rank] = x
        self._barrier.wait()
        parts = torch.stack(self._table)
        self._barrier.wait()
        return parts


@contextmanager
def split_engine(model, num_ranks, **settings):
    with split_model(model, num_ranks, **settings) as loaded:
        yield loaded.engine


@contextmanager
def split_model(model, num_ranks, **settings):
    config = ShardConfig(str(model), **{"skip_self_check": True, "num_shard": num_ranks} | settings)
    barrier = threading.Barrier(num_ranks, timeout=60)
    table, inboxes = [None] * num_ranks, [queue.SimpleQueue() for _ in range(num_ranks)]
    groups = [ThreadGroup(rank, table, barrier, inboxes) for rank in range(num_ranks)]
    groups = groups if num_ranks > 1 else [Group()]

    def follow(rank):
        with suppress(threading.BrokenBarrierError):
            run_step = load_share(config, groups[rank], inboxes[0].put)
            while step := inboxes[rank].get():
                run_step(step)

    followers = [threading.Thread(target=follow, args=(rank,)) for rank in range(1, num_ranks)]
    threads = torch.get_num_threads()
    for follower in followers:
        follower.start()
    try:
        yield load_model(config, lambda phase, detail: None, groups[0])
    finally:
        barrier.abort()
        groups[0].announce(None)
        for follower in followers:
            follower.join()
        torch.set_num_threads(threads)


def faulty_rank(folder, rank, function, fault):
    """Variables under which one rank runs the statement `fault` before a function of start-up."""
    module = {"join": "ranks.group", "Loader": "executors.holdings", "follow": "executors.cpu"}[
        function
    ]
    (folder / "sitecustomize.py").write_text(f"""
import os, sys, time
if sys.orig_argv[-1] == "rank-{rank}":
    import shardline_shard.{module} as module
    real = module.{function}
    def faulty(*args):
        {fault}
        return real(*args)
    module.{function} = faulty
""")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
