"""Scratch folders and processes for compiling, of which nothing outlasts the shard.

A shard can end by SIGKILL, and a compiler starts programs of its own. So each has a process group,
and a janitor, which is this file run as a script, clears up as soon as the shard's pipe closes.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


class Workspace:
    def __init__(self, cache: Path) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="shardline-compile-")).absolute()
        self.drafts = cache / f".{self.scratch.name}"  # in the cache, to be renamed into place
        self._started: list[subprocess.Popen[bytes]] = []
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, self.drafts, self.scratch],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._janitor.stdin is not None
        self._pipe = self._janitor.stdin

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *error: object) -> None:
        self._pipe.close()
        self._janitor.wait()
        for process in self._started:
            process.kill()
            process.wait()

    def start(
        self, command: Sequence[str], log: Path, environment: Mapping[str, str] = os.environ
    ) -> "subprocess.Popen[bytes]":
        """It runs in the folder of its log, since neuronx-cc writes wherever it is started."""
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=log.parent,
                env={**environment, "TMPDIR": str(self.scratch)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._pipe.write(b"%d\n" % process.pid)
        self._started.append(process)
        return process

    def finish(self, process: "subprocess.Popen[bytes]") -> None:
        """End what a process has left running, and let go of its id, which may be used again."""
        _kill(process.pid)
        self._pipe.write(b"%d\n" % -process.pid)

    def adopt_forks(self) -> None:
        """Treat each fork of this process as if `start` had made it, until the workspace closes."""

        def move_in() -> None:
            if not self._pipe.closed:
                os.setsid()
                # With the shard's handler, a SIGTERM would stop the shard and not this fork.
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                with self._pipe:
                    self._pipe.write(b"%d\n" % os.getpid())
                os.chdir(self.scratch)
                os.environ["TMPDIR"] = tempfile.tempdir = str(self.scratch)

        os.register_at_fork(after_in_child=move_in)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _clear_up(folders: Sequence[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        (groups.add if group > 0 else groups.discard)(abs(group))
    for group in groups:
        _kill(group)
    for folder in folders:
        for _ in range(50):  # a dying process may still finish a write
            shutil.rmtree(folder, ignore_errors=True)
            if not os.path.exists(folder):  # noqa: PTH110 (never raises)
                break
            time.sleep(0.1)


if __name__ == "__main__":
    _clear_up(sys.argv[1:])
