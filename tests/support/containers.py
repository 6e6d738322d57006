"""Run an image's entry point as a container would, with this environment's Shardline.

Bubblewrap makes it process 1, with its user id, no capabilities and a read-only root that holds
only its mounts. Its network is a namespace from tests/support/network.py.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import requests

from tests.support.images import read_image
from tests.support.processes import START_TIMEOUT_S, Process, wait_until
from tests.support.tools import ROOT, deploy_tool

SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys", sys.base_prefix, sys.prefix, ROOT)
KEPT = ("PYTHONPATH", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")
LONG = {"inputs": "x", "parameters": {"max_new_tokens": 1500}}


class Container(Process):
    def __init__(self, host, image, args, env=(), mounts=(), user=None):
        """`mounts` maps a path inside to one outside. Under /opt/ml it is read-only."""
        self.host, image = host, read_image(image.removeprefix("shardline-"))
        env = {
            **image.env,
            **{name: os.environ[name] for name in KEPT if name in os.environ},
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SHARDLINE_SKIP_SELF_CHECK": "true",
            **dict(env),
        }
        user = image.user if user is None else user
        options = f"--unshare-user --uid {user} --gid {user} --cap-drop ALL --unshare-pid "
        options += "--as-pid-1 --die-with-parent --clearenv --dev /dev --proc /proc --dir /tmp"
        box = [*host.command, deploy_tool("bwrap"), *options.split()]
        binds = [("--ro-bind-try", path, path) for path in SYSTEM]
        for inside, outside in dict(mounts).items():
            binds.append(("--ro-bind" if "/opt/ml" in inside else "--bind", outside, inside))
        for bind in sorted(binds, key=lambda bind: len(Path(bind[2]).parts)):
            box += bind
        for pair in env.items():
            box += ["--setenv", *pair]
        self._box = [*map(str, box), "--remount-ro", "/", "--chdir", image.workdir]
        super().__init__(*args, command=[*self._box, *image.entrypoint])

    def terminate(self):
        (first,) = psutil.Process(self.popen.pid).children()
        first.send_signal(signal.SIGTERM)

    def passes(self, command):
        """A probe, which sees the same files, variables and network."""
        probe = subprocess.run([*self._box, *command], capture_output=True, timeout=60)
        return probe.returncode == 0

    def call(self, port, path, body=None, **options):
        method, options = "GET" if body is None else "POST", {"timeout": 120} | options
        with self.host.entered():
            return requests.request(method, f"http://127.0.0.1:{port}{path}", json=body, **options)

    def status(self, port, path):
        try:
            return self.call(port, path).status_code
        except requests.ConnectionError:
            return None

    def wait_for(self, condition):
        def holds():
            assert self.popen.poll() is None, self.log
            return condition()

        return wait_until(holds, START_TIMEOUT_S)

    def assert_answers(self, port):
        """As the scripted model does."""
        reply = self.call(port, "/generate", {"inputs": " red"})
        assert reply.json() == {"generated_text": " green blue"}
