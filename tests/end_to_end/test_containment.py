"""What a container does to a command: it makes it process 1, and may leave it nowhere to write."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.hub import Hub
from tests.support.processes import Http, Process, Shard, wait_until

BIN = Path(sys.executable).parent
UNSHARE = ("unshare", *["--map-root-user"] * (os.geteuid() != 0))
PROCESS_ONE = (*UNSHARE, "--pid", "--mount-proc", "--kill-child")
READ_ONLY = """
for folder in /tmp /var/tmp /usr/tmp; do
  test -d $folder || continue
  mount --rbind $folder $folder && mount -o remount,bind,ro $folder || exit
done
cd /proc && exec "$@"
"""
NOWHERE_TO_WRITE = (*UNSHARE, "--mount", "sh", "-c", READ_ONLY, "sh")

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and subprocess.run([*PROCESS_ONE, "true"]).returncode != 0,
    reason="needs namespaces",
)


def process_one(process):
    (first,) = psutil.Process(process.popen.pid).children()
    return first


def leave_an_orphan(first):
    """As a probe does that starts something and does not wait for it."""
    user = ["--user", "--preserve-credentials"] * (os.geteuid() != 0)
    enter = ["nsenter", "--target", str(first.pid), *user, "--pid"]
    subprocess.run([*enter, "sh", "-c", "sleep 300 &"], check=True)
    return wait_until(lambda: [child for child in first.children() if child.name() == "sleep"])[0]


@pytest.mark.parametrize(
    ("program", "role"),
    [
        ("shardline", "router"),
        ("shardline-entrypoint", "router"),
        pytest.param("shardline", "shard", marks=pytest.mark.slow),
        pytest.param("text-generation-launcher", "serve", marks=pytest.mark.slow),
    ],
)
def test_process_one_reaps_orphans_and_ends_on_sigterm(tiny_model, program, role):
    env = {"MODEL_ID": str(tiny_model), "HOSTNAME": "127.0.0.1", "PORT": "0"}
    env |= {"SHARDLINE_LISTEN": "127.0.0.1:0", "SHARDLINE_SHARD": f"unix://{tiny_model}/none"}
    with Process(role, env=env, command=(*PROCESS_ONE, BIN / program)) as process:
        process.wait_for_log("Listening on")
        orphan = leave_an_orphan(first := process_one(process))
        orphan.kill()
        wait_until(lambda: not orphan.is_running())  # as a zombie still is
        first.terminate()
        assert process.wait_for_exit() == 0


def test_serve_as_process_one_still_learns_how_its_shard_ended(tiny_model):
    with Http(
        "serve", "--model-id", tiny_model, command=(*PROCESS_ONE, BIN / "shardline")
    ) as server:
        server.wait_for_log("Starting")
        server.children()["shard"].kill()
        assert server.wait_for_exit() == 1
        assert "The shard failed: it was killed (SIGKILL)" in server.log.splitlines()[-1]


COUNTS_INTERRUPTS = """
import os, signal
from shardline.init import leave_process_one
leave_process_one()
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
print("ready", flush=True)
count = 0
while signal.sigwait({signal.SIGINT, signal.SIGTERM}) == signal.SIGINT:
    print("interrupted", flush=True)
    count += 1
os._exit(count)
"""


def test_one_ctrl_c_at_a_terminal_reaches_the_command_once():
    ours, theirs = pty.openpty()
    command = [*PROCESS_ONE, "setsid", "--ctty", sys.executable, "-c", COUNTS_INTERRUPTS]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        (first,) = psutil.Process(process.pid).children()
        first.suspend()  # so that a second signal could not merge with the first
        os.write(ours, b"\x03")
        assert process.stdout.readline() == "interrupted\n"
        first.resume()
        first.send_signal(signal.SIGTERM)
        assert process.wait() == 1
    os.close(ours)
    os.close(theirs)


def without_temporary_folder():
    command = (*NOWHERE_TO_WRITE, sys.executable, "-m", "shardline")
    return {"command": command, "env": dict.fromkeys(("TMPDIR", "TEMP", "TMP"), "/proc")}


@pytest.mark.parametrize("line", ["serve", "verify", "compile", "shard --device xla"])
def test_a_command_that_needs_a_temporary_folder_says_so(tiny_model, line):
    with Process(*line.split(), "--model-id", tiny_model, **without_temporary_folder()) as process:
        assert process.wait_for_exit() == 1
        assert "Traceback" not in process.log
        assert "No temporary folder can be written to" in process.log.splitlines()[-1]
        assert "set TMPDIR" in process.log.splitlines()[-1]


@pytest.mark.slow
def test_a_cpu_shard_does_without_one_and_warns(tiny_model):
    with Shard(tiny_model, **without_temporary_folder()) as shard:
        assert "No temporary folder can be written to" in shard.ready().log


def test_a_download_with_nowhere_to_go_is_refused():
    options = without_temporary_folder()
    options["env"] |= {"HF_HUB_CACHE": "/tmp/absent", "HF_HUB_OFFLINE": "0"}
    with Hub({}) as hub:
        options["env"]["HF_ENDPOINT"] = hub.url
        with Process("check", "team/model", **options) as process:
            assert process.wait_for_exit() == 1
            assert "Set --huggingface-hub-cache or TMPDIR" in process.log.splitlines()[-1]
