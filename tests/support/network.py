"""Make hosts out of network namespaces: one alone, or two joined by a cable and nothing else."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
LINK = "cable"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation
MACS = ("02:00:00:00:00:01", "02:00:00:00:00:02")
NOBODYS_MAC = "02:00:00:00:00:ff"


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Host:
    """A namespace with no name: it goes when its last process does, even if the test is killed."""

    def __init__(self, pid, address):
        self.pid, self.address = pid, address
        self._path = Path(f"/proc/{pid}/ns/net")
        self.command = ("nsenter", f"--net={self._path}")  # a prefix, which keeps the pid
        self.peer = None

    def ip(self, arguments):
        subprocess.run([*self.command, "ip", *arguments.split()], check=True, timeout=30)

    def cut(self):
        """Loses every packet, both ways. The links stay up, so neither sender gets an error."""
        self._send_to(NOBODYS_MAC)
        self.peer._send_to(NOBODYS_MAC)

    def mend(self):
        for host in self, self.peer:
            host._send_to(MACS[ADDRESSES.index(host.peer.address)])

    def _send_to(self, mac):
        self.ip(f"neighbour replace {self.peer.address} lladdr {mac} dev {LINK} nud permanent")

    @contextmanager
    def entered(self):
        """Moves the calling thread here, with the sockets, threads and processes that it makes.

        gRPC connects from threads of its own, which stay where they were first started.
        """
        with Path("/proc/thread-self/ns/net").open() as home, self._path.open() as here:
            _join(here)
            try:
                yield self
            finally:
                _join(home)


def _unavailable(reason):
    message = f"Network namespaces cannot be made here: {reason}"
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


@contextmanager
def _host(address):
    for tool in "ip", "nsenter", "unshare":
        if not shutil.which(tool):
            _unavailable(f"{tool} is not installed.")
    # `cat` holds the namespace until its input closes. The echo proves that it is inside.
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes) as holder:
        if not holder.stdout.readline():
            _unavailable(holder.stderr.read().decode().strip())
        yield Host(holder.pid, address)


@contextmanager
def on_a_lone_host():
    """Moves the calling thread to a host that has only loopback, and so every port free."""
    with _host("127.0.0.1") as host:
        host.ip("link set lo up")
        with host.entered():
            yield host


@contextmanager
def two_hosts():
    with _host(ADDRESSES[0]) as near, _host(ADDRESSES[1]) as far:
        near.peer, far.peer = far, near
        try:
            near.ip(f"link add {LINK} type veth peer name {LINK} netns {far.pid}")
        except subprocess.CalledProcessError:
            _unavailable("a veth pair was refused.")
        for host, mac in zip((near, far), MACS, strict=True):
            host.ip("link set lo up")
            host.ip(f"address add {host.address}/30 dev {LINK}")
            host.ip(f"link set {LINK} address {mac} up")
        near.mend()
        yield near, far
