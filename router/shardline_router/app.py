"""Open the HTTP port, serve until told to stop, and drain."""

import asyncio
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from shardline_router.api import openai, sagemaker, status, tgi, vertex
from shardline_router.api.access import require_key
from shardline_router.api.bodies import LARGE_BODIES_AT_ONCE, TURNS, take_turns
from shardline_router.api.connections import watch_unsized_reply
from shardline_router.api.cors import allow_origins
from shardline_router.api.http import PIPELINE, report_errors, report_faults
from shardline_router.api.observing import observe
from shardline_router.api.reference import pages
from shardline_router.api.reference.document import make_document
from shardline_router.config import RouterConfig
from shardline_router.errors import CannotStart
from shardline_router.pipeline import Pipeline

log = logging.getLogger(__name__)

CLOSE_GRACE_S = 0.5  # the drain is over by then; this is for clients that have stopped reading


def make_app(pipeline: Pipeline) -> web.Application:
    app = web.Application(middlewares=[report_errors, report_faults, take_turns])
    app[TURNS] = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)
    app[PIPELINE] = pipeline
    observe(app)
    for dialect in (tgi, openai, sagemaker, vertex, status, pages):
        app.add_routes(dialect.routes)
    vertex.add_named_routes(app, pipeline.config)
    app[pages.DOCUMENT] = make_document(app.router.routes(), pipeline.config)
    app.on_response_prepare.append(watch_unsized_reply)
    allow_origins(app, pipeline.config.cors_allow_origin)
    require_key(app, pipeline.config)
    return app


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request is told why. aiohttp would also log the bad line, which can be a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def run_router(config: RouterConfig, stop: asyncio.Event) -> None:
    """Returns after `stop` and a drain. Raises what ended the router, if anything else did."""
    pipeline = Pipeline(config)
    server_logger.addFilter(_is_our_fault)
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
    await asyncio.wait(tasks)
    done.pop().result()
