"""Keep compiled graphs between starts. Any fault here only costs the time to compile."""

import hashlib
import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class GraphCache:
    def __init__(self, cache_dir: str, key: Mapping[str, object]) -> None:
        """`key` is everything that the graphs depend on, which the weights' values are not."""
        self._key = {"version": FORMAT_VERSION, **key}
        name = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()[:32]
        self.folder = Path(os.path.expanduser(cache_dir), "neuron-legacy", name)  # noqa: PTH111 (never raises)

    def is_sound(self) -> bool:
        """The library would hand a damaged graph straight to the device."""
        try:
            return (self.folder / MANIFEST).read_bytes() == self._manifest(self.folder)
        except OSError:
            return False

    def store(self, save: Callable[[str], None]) -> None:
        """`save` fills a folder, which then takes its place whole."""
        draft, old = (self.folder.with_suffix(f".{secrets.token_hex(8)}") for _ in range(2))
        try:
            draft.mkdir(parents=True)
            save(str(draft))
            (draft / MANIFEST).write_bytes(self._manifest(draft))
            if self.folder.exists():  # whoever is reading it now finds a graph missing, at worst
                self.folder.rename(old)
            draft.rename(self.folder)
        except OSError as error:
            if not self.is_sound():  # or else another replica was first
                log.warning(
                    "The compiled graphs are not kept (%s), so the next start compiles again. "
                    "--cache-dir can move them.",
                    error,
                )
        finally:
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)

    def _manifest(self, folder: Path) -> bytes:
        files = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in folder.iterdir()
            if path.suffix == ".neff"
        }
        return json.dumps({**self._key, "files": files}, sort_keys=True, indent=1).encode()
