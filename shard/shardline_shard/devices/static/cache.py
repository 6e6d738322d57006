"""Where compiled graphs are kept between starts."""

import hashlib
import logging
import tempfile
from pathlib import Path

from shardline_shard.config import ShardConfig

log = logging.getLogger(__name__)


def cache_folder(config: ShardConfig, *versions: object) -> tuple[Path, bool]:
    """The folder for this device and these versions, and whether it can be written to."""
    name = f"{config.device}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:16]}"
    folder = Path(config.cache_dir).expanduser() / "graphs" / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Graphs compiled now will not be kept in %s: %s.", folder, error.strerror)
        return folder, False
    return folder, True
