"""Tests on real torch-xla, with its CPU device. `make test-xla` runs each file in its own process.

The shard and the router run in that process too, so that a test can read torch-xla's counters.
"""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
import requests

from shardline_router.app import run_router
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from shardline_shard.executors.static.xla import XlaRuntime
from shardline_shard.service.server import run_shard
from tests.support.processes import Http, wait_until


class Server(Http):
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        with suppress(requests.ConnectionError):
            return self.get("/health").ok


@pytest.fixture(scope="session")
def loop():
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def stores(monkeypatch):
    """What each model that is loaded holds on the device."""
    stores, collectives = [], XlaRuntime.collectives
    monkeypatch.setattr(
        XlaRuntime, "collectives", lambda self, s, d: stores.append(s) or collectives(self, s, d)
    )
    return stores


@pytest.fixture
def serve(loop, cache_dir, tmp_path_factory, stores):
    @contextmanager
    def serve(model, **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        address, stop = f"unix://{tmp_path_factory.mktemp('s')}/shard", asyncio.Event()
        own = {"device": "xla", "listen": address, "cache_dir": str(cache_dir)}
        small = {"max_batch_size": 4, "max_total_tokens": 256, "max_batch_prefill_tokens": 48}
        shard = run_shard(ShardConfig(str(model), **own | small | settings), lambda: None, stop)
        router = run_router(RouterConfig((address,), "127.0.0.1", port), stop)
        running = [asyncio.run_coroutine_threadsafe(each, loop) for each in (shard, router)]
        server = Server(port)
        try:
            wait_until(lambda: server.is_ready() or any(each.done() for each in running), 280)
            server.store = stores[-1]
            yield server
        finally:
            loop.call_soon_threadsafe(stop.set)
            for each in running:
                each.result(60)

    return serve
