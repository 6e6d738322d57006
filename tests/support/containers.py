"""Run an image's entry point as a container would: in its own files if it was built, and otherwise
with this environment's Shardline.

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

SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", sys.base_prefix, sys.prefix, ROOT)
KEPT = ("PYTHONPATH", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")
LONG = {"inputs": "x", "parameters": {"max_new_tokens": 1500}}


class Container(Process):
    def __init__(self, host, image, args, env=(), mounts=(), user=None, read_only=()):
        """`mounts` maps a path inside to one outside. Those under /opt/ml are read-only too."""
        if isinstance(image, str):
            image = read_image(image.removeprefix("shardline-"))
        self.host, user, mounts = host, image.user if user is None else user, dict(mounts)
        options = "--cap-drop ALL --unshare-pid --as-pid-1 --die-with-parent --clearenv"
        if image.root:
            for inside in mounts:
                (image.root / inside[1:]).mkdir(parents=True, exist_ok=True)
            # The id is real, so the image's file modes count. The capabilities go once it is taken.
            options += " --cap-add CAP_SETUID --cap-add CAP_SETGID"
            become = f"setpriv --reuid {user} --regid {user} --clear-groups --pdeathsig keep"
            binds, env = [("--ro-bind", image.root, "/")], image.env | dict(env)
        else:
            options += f" --unshare-user --uid {user} --gid {user} --dir /tmp"
            become, binds = "", [("--ro-bind-try", path, path) for path in SYSTEM]
            env = {
                **image.env,
                **{name: os.environ[name] for name in KEPT if name in os.environ},
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "SHARDLINE_SKIP_SELF_CHECK": "true",
                **dict(env),
            }
        binds += [("--dev", "/dev"), ("--proc", "/proc"), ("--ro-bind", "/sys", "/sys")]
        for inside, outside in mounts.items():
            is_read_only = "/opt/ml" in inside or inside in read_only
            binds.append(("--ro-bind" if is_read_only else "--bind", outside, inside))
        box = [*host.command, deploy_tool("bwrap"), *options.split()]
        for bind in sorted(binds, key=lambda bind: len(Path(bind[-1]).parts)):
            box += bind
        for pair in env.items():
            box += ["--setenv", *pair]
        box += ["--remount-ro", "/", "--chdir", image.workdir, *become.split()]
        self._box = [*map(str, box)]
        super().__init__(*args, command=[*self._box, *image.entrypoint])

    def terminate(self):
        (first,) = psutil.Process(self.popen.pid).children()
        first.send_signal(signal.SIGTERM)

    def passes(self, command):
        """A probe, which sees the same files, variables and network."""
        probe = subprocess.run([*self._box, *command], timeout=60)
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
