"""Reach a server. A private one is `serve` on a Unix socket, so it answers as any other does."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import msgspec

from shardline.arguments import make_config
from shardline.layout import lay_out
from shardline.supervisor import Supervisor, orders_for, socket_folder
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal

T = TypeVar("T")
Json = dict[str, Any]

KEY_VARIABLE = "SHARDLINE_API_KEY"
NO_LINE_FOR_EACH = "info,shardline_router.api.observing=warn"
AT_ONCE = 512  # requests that keep a private server full: twice what a shard holds
RETRY_S = 0.1
CONNECT_S, SILENCE_S = 30, 600  # for a server at a URL


class RequestFailed(Exception):
    """The server refused a request, or could not finish it."""


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    @classmethod
    def at(cls, url: str) -> "Server":
        key = os.environ.get(KEY_VARIABLE, "").strip()
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=SILENCE_S),
        )
        return cls(session, url)

    async def __aenter__(self) -> "Server":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._session.get(f"{self._url}/v1/models", allow_redirects=False) as reply:
            await _require_success(reply)
            return str((await reply.json())["data"][0]["id"])

    async def events(self, path: str, body: Json) -> AsyncIterator[Json]:
        """Of a stream. Raises RequestFailed."""
        call = self._session.post(
            self._url + path, json=body | {"stream": True}, allow_redirects=False
        )
        async with call as reply:
            await _require_success(reply)
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := msgspec.json.decode(line.removeprefix(b"data: "))):
                        raise RequestFailed(message_of(event))
                    yield event

    async def answer(self, path: str, body: bytes) -> tuple[int, Json]:
        """A private server's status and reply. What is only the server's trouble is waited out."""
        while True:
            with suppress(aiohttp.ClientError):  # the supervisor will say what became of it
                async with self._session.post(self._url + path, data=body) as reply:
                    status, content = reply.status, await reply.json()
                if status not in (429, 503) and (status not in (424, 500) or await self.is_ready()):
                    return status, content
            await asyncio.sleep(RETRY_S)

    async def is_ready(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{self._url}/health") as reply:
                return reply.ok
        return False


async def with_private_server(
    given: Mapping[str, Any], work: Callable[[Server], Awaitable[T]]
) -> T:
    """Raises Refusal if the server fails for good. Its processes end with this thread."""
    layout = lay_out(
        make_config(ShardConfig, {**given, "graceful_termination_timeout": 0}), os.environ
    )
    supervisor = Supervisor(layout.config)

    async def once_ready(path: str) -> T:
        connector, forever = aiohttp.UnixConnector(path, limit=0), aiohttp.ClientTimeout()
        session = aiohttp.ClientSession(connector=connector, timeout=forever)
        async with Server(session, "http://localhost") as server:
            while not await server.is_ready():  # noqa: ASYNC110
                await asyncio.sleep(RETRY_S)
            return await work(server)

    with socket_folder() as folder:
        own = {"hostname": f"unix://{folder}/http", "graceful_termination_timeout": 0}
        serving = asyncio.create_task(supervisor.run(orders_for({**given, **own}, layout, folder)))
        working = asyncio.create_task(once_ready(f"{folder}/http"))
        try:
            await asyncio.wait([serving, working], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise Refusal(serving.result() or "The server stopped.")
            return working.result()
        finally:
            working.cancel()
            supervisor.stop()
            await asyncio.wait([serving, working])


def message_of(reply: Json) -> str:
    error = reply.get("error") or reply
    return str(error.get("message", error) if isinstance(error, dict) else error)


async def _require_success(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        text = await reply.text(errors="replace")
        with suppress(ValueError):
            text = message_of(msgspec.json.decode(text, type=Json))
        remedy = f" Set {KEY_VARIABLE}." * (reply.status == 401)
        raise RequestFailed(f"The server answered {reply.status}: {text[:500]}{remedy}")
