"""`shardline batch`: answer a file of requests in OpenAI's batch format.

Rows are written in the order of the requests, and a row's id is a hash of its request. So the
output alone says where an interrupted run stands, and whether its input has changed since.
"""

import asyncio
import codecs
import fcntl
import hashlib
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from shardline.callers.servers import AT_ONCE, Json, Server, with_private_server
from shardline_shard.base.errors import Refusal

log = logging.getLogger(__name__)

MOST_AHEAD = 4096  # rows that may be ready while an earlier one is not
PROGRESS_S = 5
Line = tuple[int, bytes]  # with its number


class _Named(msgspec.Struct):
    custom_id: str | int | None = None


class _Request(_Named, kw_only=True):
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    body: Json
    method: Literal["POST"] = "POST"


async def run_batch(given: Mapping[str, Any]) -> None:
    source, target = (Path(given[name]) for name in ("input_file", "output_file"))
    try:
        with ExitStack() as files:
            if source.exists() and not source.is_file():
                raise Refusal(f"{source} must be a file, since it is read more than once.")
            requests = files.enter_context(source.open("rb"))
            total = sum(1 for _ in _lines(requests))
            if target.exists() and not target.is_file():
                raise Refusal(
                    f"{target} must be a file, since it records how far the run has come."
                )
            rows = files.enter_context(target.open("a+b"))
            try:
                fcntl.flock(rows, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"Another run is writing {target}.") from None
            done = _keep_whole_rows(rows, _lines(requests))
            log.info("%d of %d rows are in %s", done, total, target)
            if done < total:
                left = islice(_lines(requests), done, None)
                await with_private_server(given, partial(_answer_all, left, rows, done, total))
    except OSError as error:
        raise Refusal(f"{error.filename or target}: {error.strerror}.") from None


def _lines(file: BinaryIO) -> Iterator[Line]:
    file.seek(0)
    for number, line in enumerate(file, 1):
        if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise Refusal(f"{file.name} is UTF-16. Save it as UTF-8.")
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, text


def _row_id(line: Line) -> str:
    return f"batch_req_{hashlib.sha256(b'%d %b' % line).hexdigest()[:32]}"


def _keep_whole_rows(rows: BinaryIO, lines: Iterator[Line]) -> int:
    """How many there are. A last one that was cut off is removed."""
    rows.seek(0)
    count = end = 0
    for row in rows:
        start = b'{"id":"%b"' % _row_id(next(lines, (0, b""))).encode()
        if not start.startswith(row[: len(start)]):
            raise Refusal(
                f"Line {count + 1} of {rows.name} is no answer to this input. Give another output "
                "file, or remove that one to start again."
            )
        if row.endswith(b"\n"):
            count, end = count + 1, end + len(row)
    rows.truncate(end)
    return count


async def _answer_all(
    lines: Iterator[Line], rows: BinaryIO, done: int, total: int, server: Server
) -> None:
    ahead, places = deque[asyncio.Task[Json]](), asyncio.Semaphore(AT_ONCE)
    began = told = time.monotonic()
    num_before, num_failed = done, 0
    try:
        while True:
            more = islice(lines, MOST_AHEAD - len(ahead))
            ahead += (asyncio.create_task(_answer(server, line, places)) for line in more)
            if not ahead:
                return
            await asyncio.wait([ahead[0]], timeout=PROGRESS_S)
            while ahead and ahead[0].done():
                row = ahead.popleft().result()
                rows.write(msgspec.json.encode(row) + b"\n")
                done, num_failed = done + 1, num_failed + bool(row["error"])
            rows.flush()
            if (now := time.monotonic()) - told >= PROGRESS_S or done == total:
                told, rate = now, (done - num_before) / (now - began)
                log.info(
                    "%d of %d rows, %.1f a second; %d failed in this run",
                    done,
                    total,
                    rate,
                    num_failed,
                )
    finally:
        for task in ahead:
            task.cancel()


async def _answer(server: Server, line: Line, places: asyncio.Semaphore) -> Json:
    row: Json = {"id": _row_id(line), "custom_id": None, "response": None, "error": None}
    try:
        with suppress(msgspec.ValidationError):
            row["custom_id"] = msgspec.json.decode(line[1], type=_Named).custom_id
        request = msgspec.json.decode(line[1], type=_Request)
        if request.body.get("stream"):
            raise ValueError("a batch cannot `stream`")
    except (ValueError, RecursionError) as error:
        return row | {"error": {"code": "invalid_request", "message": f"Line {line[0]}: {error}"}}
    async with places:
        status, reply = await server.answer(request.url, msgspec.json.encode(request.body))
    row["response"] = {"status_code": status, "request_id": row["id"], "body": reply}
    if status != 200:
        cause = reply["error"]
        row["error"] = {"code": cause.get("code") or cause["type"], "message": cause["message"]}
    return row
