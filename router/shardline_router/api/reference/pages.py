"""Serve the OpenAPI document, and Swagger UI from installed files, so that it needs no internet."""

from importlib.metadata import distribution

from aiohttp import web

from shardline_router.api.http import json_reply
from shardline_router.api.reference.document import Json

STATIC = distribution("swagger-ui-py").locate_file("swagger_ui/static")
DOCUMENT = web.AppKey("document", Json)
FILES = ("swagger-ui.css", "swagger-ui-bundle.js", "favicon-32x32.png")
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Shardline's HTTP API</title>
<link rel="icon" href="docs/favicon-32x32.png">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>
  SwaggerUIBundle({url: "api-doc/openapi.json", dom_id: "#api", validatorUrl: null});
</script>
</html>
"""

routes = web.RouteTableDef()


@routes.get("/api-doc/openapi.json")
async def document(request: web.Request) -> web.Response:
    return json_reply(request.app[DOCUMENT])


@routes.get("/docs")
async def page(request: web.Request) -> web.Response:
    return web.Response(text=PAGE, content_type="text/html")


@routes.get("/docs/")
async def page_as_folder(request: web.Request) -> web.Response:
    """TGI's address for it, from which the page's relative links would miss."""
    return web.Response(status=302, headers={"Location": "../docs"})


@routes.get("/docs/{file}")
async def page_file(request: web.Request) -> web.StreamResponse:
    if (name := request.match_info["file"]) not in FILES:
        raise web.HTTPNotFound
    return web.FileResponse(f"{STATIC}/{name}", chunk_size=2**16)
