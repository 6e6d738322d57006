"""Open the HTTP port, serve until told to stop, and drain."""

import asyncio
import gc
import logging

from aiohttp import web

from shardline_router.api import anthropic, openai, sagemaker, status, tgi, updates, vertex
from shardline_router.api.access import require_key
from shardline_router.api.bodies import keep_pace
from shardline_router.api.connections import ROOM, allow_refusal, end_unsized_reply, listening
from shardline_router.api.cors import allow_origins
from shardline_router.api.http import PIPELINE, report_errors, report_faults, send_rest
from shardline_router.api.observing import observe
from shardline_router.api.reference import pages
from shardline_router.api.reference.document import make_document
from shardline_router.api.room import Room
from shardline_router.config import RouterConfig
from shardline_router.pipeline import Pipeline

log = logging.getLogger(__name__)


def make_app(pipeline: Pipeline) -> web.Application:
    app = web.Application(
        middlewares=[report_errors, report_faults, send_rest, allow_refusal, keep_pace]
    )
    app[ROOM] = Room(pipeline.config.payload_limit)
    app[PIPELINE] = pipeline
    observe(app)
    for dialect in (tgi, openai, anthropic, sagemaker, vertex, status, pages):
        app.add_routes(dialect.routes)
    vertex.add_named_routes(app, pipeline.config)
    updates.add_routes(app, pipeline.config)
    app[pages.DOCUMENT] = make_document(app.router.routes(), pipeline.config)
    app.on_response_prepare.append(end_unsized_reply)
    allow_origins(app, pipeline.config.cors_allow_origin)
    require_key(app, pipeline.config)
    return app


async def run_router(config: RouterConfig, stop: asyncio.Event) -> None:
    """Returns after `stop` and a drain. Raises what ended the router, if anything else did."""
    pipeline = Pipeline(config)
    app = make_app(pipeline)
    gc.freeze()  # or a body with many parts sets off a walk over every library's objects

    async def drain_when_told() -> None:
        await stop.wait()
        log.info("Draining: running requests have %g s", config.graceful_termination_timeout)
        await pipeline.drain()

    async with listening(app, config.hostname, config.port, stop=stop) as (host, port):
        if port:
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        tasks = [asyncio.create_task(pipeline.fleet.run()), asyncio.create_task(drain_when_told())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    done.pop().result()
