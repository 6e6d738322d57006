"""Open the HTTP port, serve until told to stop, and drain."""

import asyncio
import logging

from aiohttp import web

from shardline_router.api import openai, status, tgi
from shardline_router.api.bodies import LARGE_BODIES_AT_ONCE, TURNS, take_turns
from shardline_router.api.http import PIPELINE, report_errors
from shardline_router.api.observing import observe
from shardline_router.config import RouterConfig
from shardline_router.errors import CannotStart
from shardline_router.pipeline import Pipeline

log = logging.getLogger(__name__)

CLOSE_GRACE_S = 0.5  # the drain is over by then; this is for clients that have stopped reading


def make_app(pipeline: Pipeline) -> web.Application:
    app = web.Application(middlewares=[report_errors, take_turns])
    app[TURNS] = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)
    app[PIPELINE] = pipeline
    observe(app)
    for dialect in (tgi, openai, status):
        app.add_routes(dialect.routes)
    return app


async def run_router(config: RouterConfig, stop: asyncio.Event) -> None:
    """Returns after `stop` and a drain. Raises what ended the router, if anything else did."""
    pipeline = Pipeline(config)
    runner = web.AppRunner(
        make_app(pipeline),
        access_log=None,
        read_bufsize=2**14,  # what each waiting body may have in memory is a multiple of this
        handler_cancellation=True,  # a client that leaves cancels its handler, and so its request
        shutdown_timeout=CLOSE_GRACE_S,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, config.hostname, config.port, backlog=1024).start()
    except OSError as error:
        raise CannotStart(
            f"Cannot listen on {config.hostname}:{config.port} ({error.strerror}). "
            "Change --hostname or --port."
        ) from None
    host, port, *_ = runner.addresses[0]
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def drain_when_told() -> None:
        await stop.wait()
        log.info("Draining: running requests have %g s", config.graceful_termination_timeout)
        await pipeline.drain()

    tasks = [asyncio.create_task(pipeline.fleet.run()), asyncio.create_task(drain_when_told())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await runner.cleanup()
    for task in tasks:
        task.cancel()
    done.pop().result()
