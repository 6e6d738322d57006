"""Where compiled graphs are kept between starts.

Reading writes nothing, and no name or content depends on a path or a time. So a cache can be moved,
archived and mounted read-only.
"""

import fcntl
import hashlib
import json
import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Entry:
    """A folder of a compiler's files, which is there whole or not at all."""

    def __init__(self, parent: Path, key: Mapping[str, object]) -> None:
        """`key` is everything that the files depend on, which the weights' values are not."""
        self._key = {"version": FORMAT_VERSION, **key}
        self.folder = parent / _digest(json.dumps(self._key, sort_keys=True).encode())[:32]

    def is_sound(self) -> bool:
        """A library would hand a damaged graph straight to the device.

        Files that the manifest does not name are passed over, since archivers add their own.
        """
        try:
            manifest = (self.folder / MANIFEST).read_bytes()
            return manifest == self._manifest(self.folder, [*json.loads(manifest)["files"]])
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def store(self, save: Callable[[str], object], drafts: Path) -> None:
        """`save` fills a folder under `drafts`, which then takes its place. Raises OSError."""
        draft = drafts / self.folder.name
        draft.mkdir(parents=True)
        save(str(draft))
        (draft / MANIFEST).write_bytes(self._manifest(draft, [p.name for p in draft.iterdir()]))
        try:
            if self.folder.exists():  # whoever is reading it now finds a graph missing, at worst
                self.folder.rename(draft.with_suffix(".old"))
            draft.rename(self.folder)
        except OSError:
            if not self.is_sound():  # or else another shard was first
                raise

    def _manifest(self, folder: Path, names: list[str]) -> bytes:
        files = {name: _digest((folder / name).read_bytes()) for name in names}
        return json.dumps({**self._key, "files": files}, sort_keys=True, indent=1).encode()


def cache_root(config: ShardConfig) -> Path:
    return Path(os.path.expanduser(config.cache_dir))  # noqa: PTH111 (never raises)


def cache_folder(config: ShardConfig, *key: object) -> Path:
    return cache_root(config) / "graphs" / f"{config.device}-{_digest(repr(key).encode())[:16]}"


def can_keep(folder: Path) -> bool:
    """Makes the folder, and warns if it cannot be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Graphs compiled now will not be kept in %s: %s.", folder, error.strerror)
        return False
    return True


def spare_folder(name: str) -> Path:
    """For what a read-only cache lacks. A host's ranks and replicas all find the same one."""
    own = Path(tempfile.gettempdir(), f"shardline-graphs-{os.getuid()}")
    own.mkdir(mode=0o700, exist_ok=True)
    found = own.lstat()
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise Refusal(f"Another user could put graphs in {own}. Remove it, or change TMPDIR.")
    (own / name).mkdir(exist_ok=True)
    return own / name


@contextmanager
def taking_turns(folder: Path, wait: Callable[[], None]) -> Iterator[None]:
    """Calls `wait` for as long as another process has the turn. The lock leaves no file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # on a volume that has no locks, work is only done twice
            while not _lock(descriptor):
                wait()
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
