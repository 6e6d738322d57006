"""Tell the log what a process runs with. A field that its config keeps out of `repr` is secret."""

import logging
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, fields
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from shardline.settings import ONLY_ON, SETTINGS
from shardline.sources import Stated
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig

log = logging.getLogger(__name__)

LIBRARIES = (
    "shardline torch transformers tokenizers grpcio triton torch-xla libtpu torch-neuronx "
    "neuronx-cc transformers-neuronx"
).split()


def log_given(stated: Mapping[str, Stated], own_fields: Mapping[str, Field[Any]]) -> None:
    """With sources, since a variable such as PORT or API_KEY may have been set for another use."""
    pairs = (f"{_pair(own_fields[name], s.value)} [{s.source}]" for name, s in stated.items())
    log.info("Given: %s", ", ".join(pairs))


def log_effective(config: RouterConfig | ShardConfig) -> None:
    """Call this once the device has been chosen."""
    own = {field: getattr(config, field.name) for field in fields(config)}
    log.info("Settings: %s", " ".join(_pair(f, v) for f, v in own.items() if v not in (None, ())))
    if isinstance(config, ShardConfig):
        device = "cpu" if config.device == "auto" else config.device
        changed = {field.name for field, value in own.items() if value != field.default}
        for setting in SETTINGS:
            if setting.name in changed and device not in ONLY_ON.get(setting.name, (device,)):
                log.info("%s has nothing to do on the %s device.", setting.flag, device)


def log_platform() -> None:
    versions = []
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    log.info(
        "Platform: %s, %d CPUs, %.1f GiB of memory, Python %s, %s",
        platform.platform(),
        len(os.sched_getaffinity(0)),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30,
        platform.python_version(),
        ", ".join(versions),
    )


def _pair(field: Field[Any], value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return f"{field.name}={text if field.repr else '(hidden)'}"
