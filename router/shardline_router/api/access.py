"""Ask for the API key on every route that is not listed here as open."""

import hashlib
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.config import RouterConfig
from shardline_router.errors import Unauthorized

# Probes, scrapers and browsers send no key, and TGI asks them for none.
OPEN_TO_GET = (
    *"/ /health /live /ping /info /version /metrics /v1/models /v1/models/{id}".split(),
    *"/docs /docs/ /docs/{file} /api-doc/openapi.json".split(),
)


def needs_key(config: RouterConfig, route: web.AbstractRoute) -> bool:
    if config.api_key is None or route.resource is None:  # the second is a 404 or a 405
        return False
    path = route.resource.canonical
    if route.method in ("GET", "HEAD"):
        return path not in (*OPEN_TO_GET, config.aip_health_route)
    return path != "/ping"


def require_key(app: web.Application, config: RouterConfig) -> None:
    if config.api_key is None:
        return
    expected = _digest(config.api_key)

    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        if needs_key(config, request.match_info.route):
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            keys = [key] * (scheme.lower() == "bearer") + request.headers.getall("x-api-key", [])[
                :1
            ]
            if not keys:
                raise Unauthorized("Send this server's API key, as `Authorization: Bearer KEY`.")
            if not any(hmac.compare_digest(_digest(each.strip()), expected) for each in keys):
                raise Unauthorized("The API key is wrong.")
        return await handler(request)

    app.middlewares.append(check_key)
    app.on_response_prepare.append(_name_the_scheme)


def _digest(key: str) -> bytes:
    """Digests are all of one length, so comparing them gives away not even the key's."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


async def _name_the_scheme(request: web.Request, response: web.StreamResponse) -> None:
    if response.status == Unauthorized.status:
        response.headers["WWW-Authenticate"] = "Bearer"
