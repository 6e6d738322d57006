"""Give each replica its own part of the host."""

import logging
import random
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from shardline.arguments import UsageError
from shardline.hardware.discovery import NOUNS, Hardware, discover, kind_of
from shardline.hardware.libraries import choose_device
from shardline.hardware.splitting import describe, split
from shardline.hardware.variables import shard_variables
from shardline.hardware.visibility import Visible, visible
from shardline.roles import require_shard_libraries
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.cores import ROOT_VARIABLE, divide, numa_nodes
from shardline_shard.base.errors import Refusal

log = logging.getLogger(__name__)

PJRT_KINDS = {"TPU": "tpu", "NEURON": "neuron"}
MOST_DEVICES = 1024
# A runtime binds its port minutes after it is chosen. Linux gives none of these away meanwhile.
QUIET_PORTS = range(61000, 65536)


@dataclass(frozen=True)
class Layout:
    config: ShardConfig  # with its device chosen, and its split
    summary: str
    variables: list[dict[str, str]]  # for each replica


def lay_out(config: ShardConfig, environment: Mapping[str, str]) -> Layout:
    root = Path(environment.get(ROOT_VARIABLE) or "/")
    if config.device == "auto":
        devices = _find_any(root, environment)
    else:
        devices = _find_named(config, root, environment)
    if devices is None:
        config = split(replace(config, device="xla" if config.device == "xla" else "cpu"), None)
        return Layout(config, f"--device {config.device}", [{} for _ in range(config.replicas)])

    if devices.hardware.count:
        config = replace(
            config, device=choose_device(devices.hardware, config.device, root, environment)
        )
    config = split(config, devices, exported_cores(config, devices))
    own = config.num_parts // config.num_nodes
    groups = [devices.ids[index * own :][:own] for index in range(config.replicas)]
    variables = [
        shard_variables(config, devices.hardware, ids, port, environment)
        for ids, port in zip(groups, _free_ports(), strict=False)
    ]
    return Layout(config, describe(config, devices), variables)


def exported_cores(config: ShardConfig, devices: Visible) -> int:
    """The split of an optimum-neuron export, where it would count. Otherwise 0."""
    if devices.hardware.kind != "neuron" or config.num_shard or config.num_nodes > 1:
        return 0
    require_shard_libraries()
    from shardline_shard.checkpoint.export import read_export
    from shardline_shard.checkpoint.hub import locate
    from shardline_shard.checkpoint.record import Record

    folder = locate(config.model_id, config.revision, config, Record(), download=False)
    return read_export(folder).num_cores or 0


def _find_any(root: Path, environment: Mapping[str, str]) -> Visible | None:
    """Says why, if the answer is the CPU."""
    pjrt = environment.get("PJRT_DEVICE", "").strip().upper()
    reasons = []
    for hardware in discover(root, (PJRT_KINDS[pjrt],) if pjrt in PJRT_KINDS else tuple(NOUNS)):
        if not hardware.count:
            reasons.append(
                f"the host's {NOUNS[hardware.kind]}s have no files in /dev, so load their driver "
                "or pass them to the container"
            )
        elif pjrt == "CPU" and hardware.kind in PJRT_KINDS.values():
            reasons.append(f"PJRT_DEVICE=CPU hides {hardware}")
        elif (devices := visible(hardware, environment)).ids:
            return devices
        else:
            reasons.append(f"{devices.source} hides {hardware}")
    why = "; ".join(reasons) or "no accelerator was found"
    if pjrt in PJRT_KINDS:
        raise Refusal(f"PJRT_DEVICE is {pjrt}, but {why}. Unset it, or give --device cpu.")
    log.log(logging.WARNING if reasons else logging.INFO, "Using the CPU: %s.", why)
    return None


def _find_named(config: ShardConfig, root: Path, environment: Mapping[str, str]) -> Visible | None:
    if (kind := kind_of(config.device)) not in NOUNS:
        return None
    found = next((hardware for hardware in discover(root, (kind,)) if hardware.count), None)
    devices = visible(found or Hardware(kind, MOST_DEVICES), environment)
    if not devices.ids:
        raise UsageError(f"--device is {config.device}, but {devices.source} hides every device.")
    if found:
        return devices
    # A sandbox may show its devices in ways of its own, so the vendor's library has the last word.
    log.warning("No %s is in /dev. Trying --device %s regardless.", NOUNS[kind], config.device)
    needed = config.replicas * config.num_parts // config.num_nodes
    ids = devices.ids if devices.source else devices.ids[:needed]
    return Visible(Hardware(kind, 0), ids, devices.source)


def _free_ports() -> Iterator[int]:
    """In a random order, so that two servers which start together do not choose alike."""
    for port in random.SystemRandom().sample(QUIET_PORTS, len(QUIET_PORTS)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port
    raise Refusal(f"No port from {QUIET_PORTS[0]} up is free on 127.0.0.1.")


def divide_cores(allowed: Collection[int], replicas: int) -> list[set[int]]:
    if replicas > len(allowed):
        raise UsageError(
            f"--replicas is {replicas}, but there are {len(allowed)} CPUs and each replica needs "
            "its own. Lower it."
        )
    return divide(numa_nodes(allowed), replicas)
