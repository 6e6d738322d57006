"""The collectives of a split model, over torch.distributed."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.group import Group
from shardline_shard.base.plan import Step
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.base.versions import Drop, Load, Loaded
from shardline_shard.ops.gpu.runtime import VENDORS, open_gpu
from shardline_shard.ranks.leader import Leader
from shardline_shard.ranks.messages import Meet, Pulse, broadcast

NO_TIMEOUT = timedelta(days=7)  # rank 0 keeps the deadlines, since it can tell whom they wait for
BLAME_WAIT_S = 3  # for the rank that caused a failed collective to be named first


class SplitGroup(Group):
    _backend: dist.ProcessGroup | None = None  # for activations, if not Gloo

    def __init__(self, pulse: Pulse, num_ranks: int, leader: Leader | None) -> None:
        """Only rank 0 has the `leader`."""
        self.share = Share(pulse.rank, num_ranks)
        self._pulse, self._leader = pulse, leader

    def announce(self, step: Step | Load | Drop) -> None:
        broadcast(step, self._leader.links if self._leader else ())

    def answers_to(self, order: Load) -> list[Loaded]:
        return self._leader.answers_to(order) if self._leader else []

    def all_reduce(self, x: Tensor, is_exact: bool = False) -> Tensor:
        # Gloo's own sum adds in an order that depends on a value's place in the tensor, and so on
        # the batch. Here it is always the order of the ranks.
        total, *others = self._all_gather(x).unbind()
        for part in others:
            total += part
        return total

    def broadcast(self, x: Tensor) -> Tensor:
        return self.all_reduce(x * (self.share.rank == 0))

    def gather(self, x: Tensor) -> Tensor:
        is_first = self.share.rank == 0
        parts = [torch.empty_like(x) for _ in range(self.share.num_ranks)] if is_first else None
        with _together(self._pulse):
            dist.gather(x, parts, dst=0, group=self._backend)
        return torch.cat(parts, dim=1) if parts else x

    def exchange(self, number: int) -> list[int]:
        return [int(each) for each in self._all_gather(torch.tensor([number]))]

    def _all_gather(self, x: Tensor) -> Tensor:
        # One round of messages, where Gloo's all-gather takes one for each rank.
        copies = x.expand(self.share.num_ranks, *x.shape).contiguous()
        with _together(self._pulse):
            dist.all_to_all_single(parts := torch.empty_like(copies), copies)
        return parts


class GpuGroup(SplitGroup):
    """Activations go from GPU to GPU, over NCCL or XCCL. Numbers still go over Gloo."""

    is_recordable = True

    def all_reduce(self, x: Tensor, is_exact: bool = False) -> Tensor:
        x = x.contiguous()
        if x.numel():
            with _together(self._pulse):
                dist.all_reduce(x, group=self._backend)
        return x

    def connect(self, config: ShardConfig, interface: str) -> None:
        device, name = open_gpu(config, self.share.rank).device, VENDORS[config.device].collectives
        if not dist.is_backend_available(name):
            raise Refusal(
                f"Splitting a model over GPUs needs {name.upper()}, and torch "
                f"{torch.__version__} has none. Install a build that does, or pass --num-shard 1."
            )
        defaults = {
            "nccl": {"NCCL_SOCKET_IFNAME": f"={interface}"},
            "xccl": {"CCL_ATL_TRANSPORT": "ofi"},  # the other transport needs an MPI launcher
        }
        for variable, value in defaults[name].items():
            os.environ.setdefault(variable, value)
        os.environ["LOCAL_RANK"] = str(device.index)
        os.environ["LOCAL_WORLD_SIZE"] = str(len(config.ranks_of(config.node_rank)))

        self.exchange(0)  # a rank that has no GPU is named before the others wait in a library
        try:
            self._backend = dist.new_group(backend=name, timeout=NO_TIMEOUT)
            dist.all_reduce(torch.zeros(1, device=device), group=self._backend)  # connects them
        except RuntimeError as error:
            raise Refusal(
                f"{name.upper()} could not connect the GPUs: {' '.join(str(error).split())} In a "
                "container, the usual cause is a small /dev/shm: start it with --shm-size 1g."
            ) from None
        check_sums(self, dist.get_world_size(self._backend), device)


def lead(config: ShardConfig, leader: Leader) -> Group:
    """Open the store, tell the other ranks where it is, and join them."""
    host = leader.wait_for_nodes()
    # Left to itself, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=config.num_ranks)
    meet = Meet(host, listener.getsockname()[1], host)
    store = TCPStore(
        host,
        meet.port,
        is_master=True,
        timeout=NO_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    broadcast(meet, leader.links)
    return _form(config, leader.pulse, leader, meet, store)


def join(config: ShardConfig, pulse: Pulse, meet: Meet) -> Group:
    return _form(config, pulse, None, meet, TCPStore(meet.host, meet.port, timeout=NO_TIMEOUT))


def _form(
    config: ShardConfig, pulse: Pulse, leader: Leader | None, meet: Meet, store: TCPStore
) -> Group:
    group = (GpuGroup if config.device in VENDORS else SplitGroup)(pulse, config.num_ranks, leader)
    if config.num_nodes == 1 or "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = _interface_of(meet.own_address)
    with _together(pulse):
        dist.init_process_group(
            "gloo", store=store, rank=pulse.rank, world_size=config.num_ranks, timeout=NO_TIMEOUT
        )
    if isinstance(group, GpuGroup):
        group.connect(config, _interface_of(meet.own_address))
    else:
        check_sums(group, dist.get_world_size())
    return group


def check_sums(group: Group, world_size: int, device: torch.device | None = None) -> None:
    """Some runtimes leave each process in a world of its own, and sum nothing without an error."""
    rank, count = group.share.rank, group.share.num_ranks
    total = group.all_reduce(torch.tensor([[rank + 1.0]], device=device)).item()
    if (world_size, total) != (count, expected := count * (count + 1) // 2):
        raise Refusal(
            f"The ranks are not connected as they should be: {count} were started and the world "
            f"has {world_size}, and an all-reduce that should give {expected} gave {total:g}."
        )


@contextmanager
def _together(pulse: Pulse) -> Iterator[None]:
    pulse.progress += 1
    try:
        yield
    except RuntimeError as error:
        time.sleep(BLAME_WAIT_S)
        cause = str(error).partition("\n")[0]
        raise Refusal(f"Rank {pulse.rank} lost contact with another rank: {cause}") from None
    pulse.progress += 1


def _interface_of(address: str) -> str:
    """Left to itself, Gloo would bind whatever the host's name resolves to."""
    interfaces = psutil.net_if_addrs().items()
    own = (name for name, held in interfaces if any(each.address == address for each in held))
    return next(own, "lo")  # which answers for all of 127.0.0.0/8
