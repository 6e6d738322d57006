"""Try the GPU back end on random weights, go on past any failure, and write one report.

It needs only torch, Triton and transformers. With no GPU it runs small, in Triton's interpreter.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from tests.trial import MARK, ROOT

PARTS = ["kernels", "engines", "speed"]  # they share the time evenly, and pass on what they leave
MOST_LINES = 60  # of one check's output


class Report:
    """On disk after every line, in case the machine is taken away."""

    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.path = path
        self.counts = Counter()

    def say(self, text):
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def add(self, outcome, name, seconds=0, lines=()):
        self.counts[outcome] += 1
        if len(lines) > MOST_LINES:
            lines = [*lines[: MOST_LINES // 2], "...", *lines[-MOST_LINES // 2 :]]
        self.say("\n        ".join([f"{outcome:<7} {name} ({seconds:.1f} s)", *lines]))


class Worker:
    """A process of its own, since a fault on a GPU spoils all that the process does after it."""

    def __init__(self, module, first, scratch):
        own = {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.trial.worker", module, str(first)],
            cwd=ROOT,
            env={"TRITON_CACHE_DIR": f"{scratch}/triton", **os.environ, **own},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._lines = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def next_event(self, deadline):
        """The event, and what was printed before it."""
        lines = []
        if event := self._wait(deadline, lines):
            return event, lines
        self._process.terminate()  # it prints where it is
        self._wait(time.monotonic() + 3, lines)
        return {"outcome": "TIMEOUT"}, lines

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # for its GPU memory, but one stuck in a driver may never end

    def _wait(self, deadline, lines):
        with suppress(Empty):
            while (left := deadline - time.monotonic()) > 0:
                text, _, event = self._lines.get(timeout=left).partition(MARK)
                lines += [text.rstrip()] * bool(text.strip())
                if event:
                    return json.loads(event)
        return None

    def _read(self):
        for line in self._process.stdout:
            self._lines.put(line)
        status = self._process.wait()
        self._lines.put(f'The process ended with status {status}.{MARK}{{"outcome": "CRASHED"}}')


def run_part(module, deadline, most_s, scratch, report):
    """After any failure, a new worker takes up the next check."""
    names, done = None, 0
    while (names is None or done < len(names)) and (began := time.monotonic()) < deadline:
        worker = Worker(module, done, scratch)
        try:
            event, lines = worker.next_event(deadline)
            if "checks" not in event:
                report.add(event["outcome"], "starting", time.monotonic() - began, lines)
                break
            if names is None:
                report.say("\n".join([*lines, *event["about"], ""]))
            names = event["checks"]
            while done < len(names) and (began := time.monotonic()) < deadline:
                event, lines = worker.next_event(min(deadline, began + most_s))
                report.add(event["outcome"], names[done], time.monotonic() - began, lines)
                done += 1
                if event["outcome"] != "ok":
                    break
        finally:
            worker.close()
    for name in ["its checks"] if names is None else names[done:]:
        report.add("NOT RUN", name)


def main():
    parser = argparse.ArgumentParser("make trial ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}, or a module")
    parser.add_argument("--seconds", type=float, default=560, help="for all of it (%(default)s)")
    parser.add_argument("--check-seconds", type=float, default=100, help="for one (%(default)s)")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "trial.txt")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that the worker ends

    report, began = Report(options.report), time.monotonic()
    parts = options.parts or PARTS
    with tempfile.TemporaryDirectory(prefix="trial-", ignore_cleanup_errors=True) as scratch:
        for index, part in enumerate(parts):
            report.say(f"== {part}")
            now = time.monotonic()
            own_s = (began + options.seconds - now) / (len(parts) - index)
            module = part if "." in part else f"tests.trial.{part}"
            run_part(module, now + own_s, options.check_seconds, scratch, report)
            report.say("")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.counts.items())
    report.say(f"{counts}, in {time.monotonic() - began:.0f} s.")
    print(f"The report is in {report.path}.")
    return int(report.counts.keys() != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
