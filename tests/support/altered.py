"""Real shards with one thing changed: a shorter time-out, or a device that can be held up."""

import sys

HOLDABLE = """
import os, time
from shardline_shard.engine.engine import Engine
from shardline_shard.service import pace

class Held:
    def __init__(self, executor):
        self.executor = executor
    def run(self, plan):
        while os.path.exists({path!r}):
            time.sleep(0.02)
        return self.executor.run(plan)

init = Engine.__init__
Engine.__init__ = lambda self, executor, *rest: init(self, Held(executor), *rest)
pace.MIN_STALL_S = {stall_s}
"""


def after(statements):
    """The command, for a process that runs these first."""
    script = f"{statements}\nfrom shardline.cli import main\nraise SystemExit(main())"
    return sys.executable, "-c", script


def held_while_there_is(path, stall_s):
    return after(HOLDABLE.format(path=str(path), stall_s=stall_s))
