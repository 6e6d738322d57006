"""`shardline chat`: a conversation in the terminal."""

import asyncio
import re
import sys
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from shardline.callers.servers import Json, RequestFailed, Server, with_private_server

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not drive the terminal


async def run_chat(given: Mapping[str, Any]) -> None:
    if "url" not in given:
        await with_private_server(given, partial(_converse, None, given["system"]))
        return
    async with Server.at(given["url"]) as server:
        await _converse(given["model_id"], given["system"], server)


async def _converse(model: str | None, system: str | None, server: Server) -> None:
    model = model or await server.first_model()
    opening: list[Json] = [{"role": "system", "content": system}] if system else []
    messages = [*opening]
    _show(f"Talking to {model}. /new starts again, and Ctrl-D leaves.\n", is_aside=True)
    while line := await _next_line():
        if line.strip() == "/new":
            messages = [*opening]
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                reply = await _reply(server, {"model": model, "messages": asked})
                messages = [*asked, {"role": "assistant", "content": reply}]
            except RequestFailed as error:
                if not sys.stdin.isatty():
                    raise
                _show(f"{error}\n", is_aside=True)


async def _reply(server: Server, body: Json) -> str:
    """A thought goes to standard error, so that a pipe gets only the answer."""
    content = ""
    async for event in server.events("/v1/chat/completions", body):
        for delta in (choice["delta"] for choice in event["choices"]):
            _show(delta.get("reasoning") or delta.get("reasoning_content") or "", is_aside=True)
            _show(text := delta.get("content") or "")
            content += text
    _show("\n")
    return content


def _show(text: str, is_aside: bool = False) -> None:
    print(_CONTROLS.sub("", text), end="", file=sys.stderr if is_aside else sys.stdout, flush=True)


async def _next_line() -> str:
    """Empty at the end. asyncio's own threads would keep the process until Enter is pressed."""
    loop = asyncio.get_running_loop()
    line: asyncio.Future[bytes] = loop.create_future()

    def read() -> None:
        with open(0, "rb", buffering=0, closefd=False) as keys:
            loop.call_soon_threadsafe(line.set_result, keys.readline())

    _show("> " * sys.stdin.isatty(), is_aside=True)
    threading.Thread(target=read, daemon=True).start()
    return (await line).decode(errors="replace")
