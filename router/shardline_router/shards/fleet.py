"""Keep one link for each address that the --shard flags stand for, as they come and go."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from shardline_router.config import RouterConfig
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import Sighting
from shardline_router.shards.channel import open_channel, read_credentials
from shardline_router.shards.discovery import dns_name, follow
from shardline_router.shards.joining import Joiner
from shardline_router.shards.link import Link
from shardline_router.shards.models import Models
from shardline_router.shards.updates import Updates

Endpoint = tuple[str, str | None]  # an address, and the name to expect in its certificate


class Fleet:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher) -> None:
        self._config = config
        self._dispatcher = dispatcher
        self.models, self.updates = Models(dispatcher), Updates()
        self._joiner = Joiner(config, dispatcher, self.models)
        self._credentials = read_credentials(config)
        self._found: dict[str, set[Endpoint]] = {}  # for each --shard
        self._links: dict[Endpoint, Link] = {}
        self._claims: dict[str, Link] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def sightings(self) -> dict[str, Sighting]:
        return {address: link.sighting() for (address, _), link in self._links.items()}

    async def run(self) -> None:
        """Ends only by raising CannotStart, if the first shard contradicts our settings."""
        for given in dict.fromkeys(self._config.shard):
            self._spawn(self._follow(given))
        try:
            raise await self._errors.get()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, given: str) -> None:
        name = self._config.shard_tls_name or dns_name(given)
        tls_name = name.rstrip(".") if name and self._credentials else None
        async for addresses in follow(given):
            self._found[given] = {(address, tls_name) for address in addresses}
            self._update_links()

    def _update_links(self) -> None:
        wanted = {endpoint for found in self._found.values() for endpoint in found}
        for endpoint in self._links.keys() - wanted:
            self._links.pop(endpoint).leave()
        for address, tls_name in wanted - self._links.keys():
            shared = self._dispatcher, self._joiner, self.updates, self._claims
            link = Link(address, self._config, *shared)
            self._links[address, tls_name] = link
            self._spawn(link.run(open_channel(address, self._credentials, tls_name)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._errors.put_nowait(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_end)
