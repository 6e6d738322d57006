"""One log format for every process: lines of text, or of JSON."""

import io
import json
import logging
import sys
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import TextIO

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

PACKAGES = ("shardline", "shardline_proto", "shardline_router", "shardline_shard")
LEVELS = {
    **dict.fromkeys(("trace", "debug", "10"), logging.DEBUG),
    **dict.fromkeys(("info", "20"), logging.INFO),
    **dict.fromkeys(("warn", "warning", "30"), logging.WARNING),
    # No level hides the cause of a failure.
    **dict.fromkeys(("error", "critical", "off", "40", "50"), logging.ERROR),
}
_TGI_MODULES = {
    "text_generation": PACKAGES,
    "text_generation_launcher": ("shardline", "shardline_shard"),  # it relays the shards' logs
    "text_generation_router": ("shardline_router",),
    "text_generation_router_v2": ("shardline_router",),
    "text_generation_router_v3": ("shardline_router",),
    "text_generation_server": ("shardline_shard",),
}


def read_filter(text: str) -> dict[str, int]:
    """Each logger's level, from the likes of `info,shardline_router=debug`. Raises KeyError."""
    parts = [part.rpartition("=") for part in text.split(",") if part.strip()]
    named = {module.strip(): LEVELS[level.strip().lower()] for module, _, level in parts}
    base = named.pop("", logging.INFO)
    # A library says more only if it is named, since its debug lines may hold tokens.
    levels = {"": max(base, logging.WARNING), **dict.fromkeys(PACKAGES, base)}
    for module, level in sorted(named.items()):
        levels |= dict.fromkeys(_TGI_MODULES.get(module.partition("::")[0], (module,)), level)
    return levels


def start_logging(role: str, log_level: str = "info", json_output: bool = False) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json(role) if json_output else _Text(role))
    logging.basicConfig(handlers=[handler])
    for name, level in read_filter(log_level).items():
        logging.getLogger(name).setLevel(level)
    if json_output:
        sys.stderr = _Strays(sys.stderr, _Json(role))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """The request that is being handled, and what came as `extra={"fields": ...}`."""
    fields = {"request_id": REQUEST_ID.get(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value is not None}


class _Text(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {role:<8} %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={value}" for name, value in _fields(record).items())
        return super().formatMessage(record) + "".join(pairs)


class _Json(logging.Formatter):
    """The first four keys are TGI's."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "timestamp": time.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "level": "WARN" if record.levelno == logging.WARNING else record.levelname,
            "message": record.getMessage().strip(),
            "target": record.name,
            "process": self._role,
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Strays(io.TextIOBase):
    """Stands for stderr, so that warnings and libraries with handlers of their own write JSON."""

    def __init__(self, stream: TextIO, formatter: _Json) -> None:
        self._stream = stream
        self._formatter = formatter
        self._unfinished = ""

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).replace("\r", "\n").rpartition("\n")
        if lines.strip():
            record = logging.LogRecord("stderr", logging.WARNING, "", 0, lines, None, None)
            self._stream.write(self._formatter.format(record) + "\n")
            self._stream.flush()
        return len(text)
