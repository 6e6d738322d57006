"""Keep a slow answer between starts. Any fault here only costs the time to work it out again."""

import hashlib
import logging
import os
import secrets
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

AnswerT = TypeVar("AnswerT")


class Store(Generic[AnswerT]):
    def __init__(self, folder: str, kind: type[AnswerT], question: object) -> None:
        """The repr of `question` holds everything that the answer depends on."""
        key = hashlib.sha256(repr((FORMAT_VERSION, kind, question)).encode()).hexdigest()[:32]
        self._path = Path(os.path.expanduser(folder), "self-check", key)  # noqa: PTH111 (never raises)
        self._kind = kind

    def read(self) -> AnswerT | None:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=self._kind)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, answer: AnswerT) -> None:
        draft = self._path.with_suffix(f".{secrets.token_hex(4)}")  # containers share process ids
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.msgpack.encode(answer))
            draft.replace(self._path)
        except OSError as error:
            log.info("Work is not kept for the next start (%s). Change --cache-dir.", error)
