"""Start a host's ranks as child processes, which cannot outlive their parent."""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

from shardline_shard.base.config import ShardConfig
from shardline_shard.ranks.messages import Link
from shardline_shard.ranks.variables import rank_variables

PR_SET_PDEATHSIG = 1
EXIT_WAIT_S = 2
FOLLOWER = Path(__file__).parents[1] / "startup" / "follower.py"


class RankProcess:
    """Make one on the main thread: Linux takes the thread that started a child to be its parent."""

    def __init__(self, config: ShardConfig, rank: int) -> None:
        self.rank = rank
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # By its path, since -m would import from the working folder. The rank is for `ps`.
                [sys.executable, FOLLOWER, f"rank-{rank}"],
                stdin=subprocess.PIPE,
                env=os.environ | rank_variables(config, rank, os.environ),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            assert self._process.stdin is not None
            with self._process.stdin as settings:
                pickle.dump((config, rank, theirs.fileno(), os.getpid()), settings)
        self.link = Link(ours)

    def cause(self) -> str:
        """Why the rank, whose link has closed, has gone."""
        try:
            return f"Rank {self.rank} failed: {explain_exit(self._process.wait(EXIT_WAIT_S))}"
        except subprocess.TimeoutExpired:
            return f"Rank {self.rank} failed: it closed its connection."


def end_all(processes: list[RankProcess]) -> None:
    """Returns when their devices are free, unless a driver will not let one go."""
    for each in processes:
        each._process.kill()
    for each in processes:
        each.cause()


def die_with_parent(parent_id: int) -> None:
    """The kernel does it, so it works for a process that is frozen or stuck too."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL.value)
    if os.getppid() != parent_id:
        os._exit(1)


def explain_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed (SIGKILL), which often means that memory ran out."
    if status < 0:
        return f"it was ended by a signal: {signal.strsignal(-status)}."
    return f"it exited with status {status}."
