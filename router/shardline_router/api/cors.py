"""Let the pages of other origins call from a browser."""

import logging
import re
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    # SDKs add headers of their own, and the wildcard does not cover Authorization.
    "Access-Control-Allow-Headers": "Content-Type, Authorization, *",
    "Access-Control-Max-Age": "600",
}


def allow_origins(app: web.Application, origins: Sequence[str]) -> None:
    """None, or `*`, allows any."""
    allowed = {_as_browsers_send(origin) for origin in origins or ["*"]}

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        origin = "*"
        if origin not in allowed:
            response.headers.add("Vary", "Origin")
            origin = request.headers.get("Origin", "")
        if origin in allowed:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"

    app.middlewares.append(_answer_preflight)
    app.on_response_prepare.append(add_headers)


def _as_browsers_send(origin: str) -> str:
    """People copy it from the address bar, with a path and all."""
    if match := re.match(r"([a-z][a-z0-9+.-]*)://([^/?#*\s]+)(?:[/?#]|$)", origin.lower()):
        scheme, host = match.groups()
        usual_port = {"http": ":80", "https": ":443"}.get(scheme, "")
        return f"{scheme}://{host.removesuffix(usual_port)}"
    if origin not in ("*", "null"):
        log.warning("--cors-allow-origin %r matches no page. Write it as https://host.", origin)
    return origin


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
        return web.Response(headers=PREFLIGHT)
    return await handler(request)
