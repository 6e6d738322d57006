"""Callers that are slow, silent or costly, each of which starts again as soon as it is answered."""

import asyncio
import json
import socket
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from tests.support.tokenizers import TEXT

RETRY_S = 0.05


@dataclass(frozen=True)
class Rogue:
    data: bytes
    count: int = 1  # at once
    sip_s: float = 0  # between two small reads of the reply, if it is read slowly
    hangs_up: bool = False


def post(path, body, *headers, length=None):
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    is_chunked = "Transfer-Encoding: chunked" in headers
    size = [] if is_chunked else [f"Content-Length: {length or len(data)}"]
    head = [f"POST {path} HTTP/1.1", "Host: test", "Connection: close", *size, *headers]
    return "\r\n".join([*head, "", ""]).encode() + data


def gzip_bomb(megabytes):
    """A thousandth of the size that it inflates to. It has no end, which nobody should reach."""
    packer = zlib.compressobj(wbits=31)
    first, other = (packer.compress(b" " * 10**6) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + other * (megabytes - 1)


@cache
def rogues():
    bomb, zipped = gzip_bomb(1000), "Content-Encoding: gzip"
    text = f"{TEXT} " * 12_000
    chat = [{"role": "user", "content": "x"}] * 15_000
    endless = {"max_new_tokens": 400, "ignore_eos": True, "top_n_tokens": 5}
    slow_schema = {"type": "json", "value": {"type": "string", "pattern": "a?" * 100_000}}
    return {
        "gzip-bomb": Rogue(post("/generate", bomb, zipped)),
        "unread-gzip-bomb": Rogue(post("/nowhere", bomb, zipped)),
        "stalled-upload": Rogue(post("/generate", b" " * 200_000, length=2_000_000), 100),
        "abandoned-upload": Rogue(post("/generate", b" " * 10**6, length=2_000_000), hangs_up=True),
        "tiny-chunks": Rogue(
            post("/generate", b"1\r\n \r\n" * 300_000 + b"0\r\n\r\n", "Transfer-Encoding: chunked")
        ),
        "slow-reader": Rogue(post("/tokenize", {"inputs": text}), 8, sip_s=0.5),
        "unread-stream": Rogue(
            post("/generate_stream", {"inputs": "x", "parameters": endless}), sip_s=5
        ),
        "silent": Rogue(b"", 200),
        "half-a-head": Rogue(b"POST /generate HTTP/1.1\r\nHost: te", 200),
        "many-prompts": Rogue(post("/v1/completions", {"prompt": ["ab"] * 390_000})),
        "many-ids": Rogue(post("/v1/completions", {"prompt": [1] * 990_000})),
        "many-messages": Rogue(post("/v1/chat/completions", {"messages": chat})),
        "huge-tokenize": Rogue(post("/tokenize", {"inputs": text})),
        "huge-truncate": Rogue(
            post("/generate", {"inputs": text, "parameters": {"truncate": 8, "max_new_tokens": 1}})
        ),
        "slow-schema": Rogue(
            post("/generate", {"inputs": "x", "parameters": {"grammar": slow_schema}}), 2
        ),
    }


async def misbehave(address, names, duration_s):
    """Returns how often each of these got each status. One that got none is `closed` or `held`."""

    async def repeat(name, rogue):
        while True:
            status = ["held"]
            try:
                await _call(address, rogue, status)
            finally:
                outcomes[name][status[-1]] += 1
            await asyncio.sleep(RETRY_S)

    chosen = {name: rogue for name, rogue in rogues().items() if name in names}
    outcomes = {name: Counter() for name in chosen}
    calls = [repeat(name, rogue) for name, rogue in chosen.items() for _ in range(rogue.count)]
    tasks = [asyncio.create_task(call) for call in calls]
    done, _ = await asyncio.wait(tasks, timeout=duration_s, return_when=asyncio.FIRST_EXCEPTION)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in done:
        task.result()
    return outcomes


async def _call(address, rogue, status):
    loop = asyncio.get_running_loop()
    with socket.socket() as connection:
        connection.setblocking(False)
        if rogue.sip_s:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**13)
        await loop.sock_connect(connection, address)
        with suppress(ConnectionError, TimeoutError):
            await loop.sock_sendall(connection, rogue.data)
            size = 2**12 if rogue.sip_s else 2**18
            while not rogue.hangs_up and (data := await loop.sock_recv(connection, size)):
                if len(status) == 1:
                    status.append(data[9:12].decode())
                await asyncio.sleep(rogue.sip_s)
    status += ["closed"] * (len(status) == 1)
