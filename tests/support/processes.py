"""Start real Shardline processes on loopback, watch their logs, and end them."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import requests

from shardline.settings import SETTINGS, UNSUPPORTED
from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub

START_TIMEOUT_S = 180  # a first start downloads the model
DEVICE_VARIABLES = ("PJRT_DEVICE", "NEURON_RT_", "TPU_VISIBLE_", "ZE_AFFINITY_MASK")


def wait_until(condition, timeout_s=30):
    """Returns the condition's first true value. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes.values()))


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def clean_environment():
    """This process's environment, less any setting that it happens to hold."""
    ours = {*UNSUPPORTED, *(n for s in SETTINGS if s.has_flag for n in s.variable_names)}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ours and not name.startswith(DEVICE_VARIABLES)
    }
    # A root with nothing in it, so that `auto` is the CPU on a developer's GPU host too.
    return kept | {"HF_HUB_DISABLE_TELEMETRY": "1", "SHARDLINE_HOST_ROOT": os.devnull}


class Process:
    """`shardline ARGS...`, as a context manager that leaves nothing running."""

    def __init__(
        self,
        *args,
        env=None,
        command=(sys.executable, "-m", "shardline"),
        cwd=None,
        self_check=False,
    ):
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name) / "log"
        with self._log_path.open("w") as log:
            self.popen = subprocess.Popen(
                [*map(str, command), *map(str, args)],
                env=clean_environment()
                | dict.fromkeys(["TMPDIR", "SHARDLINE_CACHE_DIR"], self._folder.name)
                | {"SHARDLINE_SKIP_SELF_CHECK": str(not self_check)}
                | (env or {}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        with suppress(psutil.NoSuchProcess):
            for child in self.children().values():
                child.kill()
        self.popen.kill()
        self.popen.wait()
        if error:
            print(self.log)
        self._folder.cleanup()

    @property
    def log(self):
        return self._log_path.read_text()

    def children(self):
        """The processes that it started, and that they did, by role."""
        if self.popen.poll() is not None:
            return {}
        found = {}
        for child in psutil.Process(self.popen.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess, IndexError):  # it has just ended
                found[child.cmdline()[-1]] = child
        return found

    def wait_for_log(self, pattern):
        def found():
            has_ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, f"ended without logging {pattern!r}:\n{self.log}"
            return match

        return wait_until(found, START_TIMEOUT_S)

    def wait_for_exit(self):
        return self.popen.wait(START_TIMEOUT_S)


class Http(Process):
    """`serve` or `router`, on a free loopback port."""

    def __init__(self, *args, **options):
        super().__init__(*args, "--hostname", "127.0.0.1", "--port", 0, **options)
        self._url = None

    @property
    def url(self):
        self._url = self._url or self.wait_for_log(r"Listening on (http://\S+)")[1]
        return self._url

    def ready(self):
        self.wait_for_log("Ready: serving")
        return self

    def get(self, path):
        return requests.get(self.url + path, timeout=60)

    def post(self, path, body, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def generate(self, inputs, **parameters):
        """The reply of /generate, with details."""
        reply = self.post(
            "/generate", {"inputs": inputs, "parameters": {"details": True, **parameters}}
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    def gauges(self):
        lines = (line.split() for line in self.get("/metrics").text.splitlines())
        return {words[0]: float(words[1]) for words in lines if words[0] != "#"}


class Shard(Process):
    """`shard`, by default on a free loopback port."""

    def __init__(self, model, *args, listen="127.0.0.1:0", **options):
        super().__init__("shard", "--model-id", model, "--listen", listen, *args, **options)
        self.address = self.wait_for_log(r"Listening on (\S+)")[1]
        self.channel = grpc.insecure_channel(self.address)
        self.stub = ShardStub(self.channel)

    def ready(self):
        self.stub.Warmup(pb.WarmupRequest(), wait_for_ready=True, timeout=START_TIMEOUT_S)
        return self

    def describe(self):
        return self.stub.Describe(pb.DescribeRequest(), wait_for_ready=True, timeout=30)


def customised(folder, code):
    """The variables that make each Python process run this first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, sys.path)])}


def failure_of(process, children):
    """The last line of a process that fails, and leaves none of these running."""
    assert process.wait_for_exit() == 1
    wait_until(lambda: have_ended(children))
    return process.log.splitlines()[-1]
