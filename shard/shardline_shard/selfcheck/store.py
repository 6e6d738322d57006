"""Keep the reference's answers between starts. Any fault here only costs the time to recompute."""

import hashlib
import logging
import os
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import msgspec

from shardline_shard.selfcheck.reference import Distributions, Turn

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Answers(msgspec.Struct):
    scores: list[Distributions]  # for each sequence that was asked about
    turns: list[Turn]  # for each layer and length that was asked about


class Store:
    def __init__(self, folder: str, question: Mapping[str, object]) -> None:
        """`question` is everything, apart from the libraries, that the answers depend on."""
        versions = [FORMAT_VERSION, *map(version, ("shardline", "torch", "transformers"))]
        key = hashlib.sha256(repr((versions, question)).encode()).hexdigest()[:32]
        self._path = Path(os.path.expanduser(folder), "self-check", key)  # noqa: PTH111 (never raises)

    def read(self) -> Answers | None:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=Answers)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, answers: Answers) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.msgpack.encode(answers))
            draft.replace(self._path)
        except OSError as error:
            log.info("The reference scores are not kept (%s). --cache-dir can move them.", error)
