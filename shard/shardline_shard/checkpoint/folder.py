"""The folders that a shard uses: a checkpoint's, with its small files, and the temporary one."""

import json
import os
import tempfile
from pathlib import Path
from typing import IO, Any

from shardline_shard.base.errors import Refusal

LFS_POINTER = b"version https://git-lfs"


def user_path(text: str) -> Path:
    """A path from a setting, which can then be asked what it is without an error."""
    try:
        path = Path(text).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:  # out of reach, too long, or under nobody's ~
        raise Refusal(f"{text} cannot be reached: {getattr(error, 'strerror', error)}") from None
    return path


def temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError as error:
        raise Refusal(
            f"No temporary folder can be written to ({error.strerror}). Mount a writable volume "
            "at /tmp, or set TMPDIR to one."
        ) from None


class Folder:
    """A folder on this machine. A Hub repository is one whose large files arrive on demand."""

    sha: str | None = None
    pipeline_tag: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.names = {entry.name for entry in path.iterdir()}
        except OSError as error:
            raise Refusal(f"{path} cannot be listed: {error.strerror}.") from None

    def __str__(self) -> str:
        return str(self.path)

    def fetch(self, names: list[str]) -> None:
        """Get these files ready for `open`."""

    def open(self, name: str) -> IO[bytes]:
        path = self.path / name
        try:
            file = path.open("rb")
            is_pointer = file.peek().startswith(LFS_POINTER)
        except OSError as error:
            if path.is_symlink() and not path.exists():
                raise Refusal(
                    f"{path} is a link to {path.readlink()}, which is missing. Copy the folder "
                    "with `cp -rL`, or mount the whole Hub cache."
                ) from None
            raise Refusal(f"{path} cannot be read: {error.strerror}.") from None
        if is_pointer:
            file.close()
            raise Refusal(f"{path} is only a Git LFS pointer. Run `git lfs pull` in {self.path}.")
        return file

    def read_text(self, name: str) -> str:
        with self.open(name) as file:
            try:
                return file.read().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise Refusal(f"{self.path / name} is not UTF-8. Save it as UTF-8.") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        if name not in self.names:
            return {}
        try:
            content = json.loads(self.read_text(name), object_hook=_special_float)
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"{self.path / name} is not valid JSON ({error}). Mend it, or copy it again."
            ) from None
        if not isinstance(content, dict):
            raise Refusal(f"{self.path / name} must hold a JSON object. Export it again.")
        return content


class ConfinedFolder(Folder):
    """One that a caller has named. Nothing is read through it from outside --update-root."""

    def __init__(self, text: str, root: str) -> None:
        self._root = user_path(root).resolve()
        if not (path := self._inside(self._root / text)).is_dir():
            raise Refusal(f"{path} is not a folder.")
        super().__init__(path)
        for name in self.names:
            self._inside(path / name)

    def open(self, name: str) -> IO[bytes]:
        self._inside(self.path / name)  # an index may name a file in a folder below
        return super().open(name)

    def _inside(self, path: Path) -> Path:
        try:
            real = Path(os.path.realpath(path))
            if is_inside := real.is_relative_to(self._root):
                real.exists()  # raises for a name that is too long
        except (OSError, ValueError) as error:
            raise Refusal(f"{str(path)[:200]!r} cannot be reached: {error}"[:400]) from None
        if not is_inside:
            raise Refusal(f"{path} leads outside --update-root, which is {self._root}.")
        return real


def _special_float(fields: dict[str, Any]) -> object:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields
