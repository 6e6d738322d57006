"""Serve /metrics, and give each call an id, a span and one line of the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_proto.telemetry.logs import REQUEST_ID
from shardline_proto.telemetry.tracing import begin_span
from shardline_router.api import updates
from shardline_router.api.connections import ROOM, listening
from shardline_router.api.events import VERSION_HEADER
from shardline_router.api.http import PIPELINE
from shardline_router.telemetry.calls import CALL, Call
from shardline_router.telemetry.gauges import gauges

log = logging.getLogger(__name__)

ID = web.RequestKey[str]("request_id")
STATUS = web.RequestKey[int]("status")  # once a reply has begun
CLIENT_LEFT = 499  # as proxies log it
_PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
# What a call that was refused before it reached the pipeline counts as.
_REFUSALS = {**dict.fromkeys((400, 413, 422), "validation"), 429: "overloaded", 503: "unavailable"}


def observe(app: web.Application) -> None:
    """Our middleware must stay the outermost, so that it sees what the others answer."""
    app.middlewares.insert(0, _follow_call)
    app.on_response_prepare.append(_stamp)
    app.router.add_get("/metrics", metrics)
    app.cleanup_ctx.append(_metrics_port)


async def metrics(request: web.Request) -> web.Response:
    pipeline = request.app[PIPELINE]
    lines = [*gauges(pipeline.dispatcher, pipeline.fleet.sightings()), *pipeline.metrics.text()]
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body="".join(lines).encode(errors="replace"), headers=headers)


@web.middleware
async def _follow_call(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A path that matches no route is the client's text, so only a route is ever written down.
    resource, headers = request.match_info.route.resource, request.headers
    route = resource.canonical if resource else "(no route)"
    is_work = request.method == "POST" and route != "/ping"  # not a probe or a scrape
    name, given_id = f"{request.method} {route}", headers.get("x-request-id", "")
    request[ID] = given_id if _PLAIN_ID.fullmatch(given_id) else secrets.token_hex(16)
    call = Call(request.app[PIPELINE].metrics, request.remote or "")
    if is_work:
        call.span = begin_span(name, headers.get("traceparent", ""), headers.get("tracestate", ""))
    CALL.set(call)  # each request has a task, and so a context, of its own
    REQUEST_ID.set(request[ID])

    status = 500
    try:
        response = await handler(request)
        status = response.status
        return response
    except web.HTTPException as reply:
        status = reply.status
        raise
    except (asyncio.CancelledError, ConnectionError):
        status = request.get(STATUS, CLIENT_LEFT)
        raise
    finally:
        generates = is_work and not route.endswith(("tokenize", "count_tokens", *updates.PATHS))
        if generates and not call.num_requests and status in _REFUSALS:
            call.refuse(_REFUSALS[status])
        _report(request, call, route, status, logging.INFO if is_work else logging.DEBUG)


def _report(request: web.Request, call: Call, route: str, status: int, level: int) -> None:
    summary, span = call.summary(), call.span
    if span:
        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            "http.response.status_code": status,
            "shardline.request_id": request[ID],
            **{f"shardline.{name}": value for name, value in summary.items()},
        }
        is_our_fault = status >= 500 or call.failure == "generation"
        span.end(attributes, (call.failure or str(status)) if is_our_fault else None)
    fields = {
        "status": status,
        "total_s": round(time.monotonic() - call.began_at, 4),
        **summary,
        "trace_id": span and span.trace_id,
    }
    log.log(level, "%s %s", request.method, route, extra={"fields": fields})


async def _stamp(request: web.Request, response: web.StreamResponse) -> None:
    request[STATUS] = response.status
    if ID in request:
        response.headers["x-request-id"] = request[ID]
        if version := CALL.get().version:
            response.headers[VERSION_HEADER] = version


async def _metrics_port(app: web.Application) -> AsyncIterator[None]:
    config = app[PIPELINE].config
    if (port := config.prometheus_port) is None or port == config.port != 0:
        yield
        return
    own = web.Application()
    own[PIPELINE], own[ROOM] = app[PIPELINE], app[ROOM]
    own.router.add_get("/metrics", metrics)
    async with listening(own, config.hostname, port, "--prometheus-port") as (_, port):
        log.info("Metrics are also on port %d", port)
        yield
