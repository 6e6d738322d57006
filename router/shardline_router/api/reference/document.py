"""Make the OpenAPI document from the routes that are served and the types that they decode."""

from collections.abc import Iterable, Sequence
from typing import Any

from aiohttp import web
from msgspec.json import schema_components

from shardline_router.api import anthropic_errors, vertex
from shardline_router.api.access import needs_key
from shardline_router.api.json_text import MAX_DEPTH
from shardline_router.api.reference.operations import OPERATIONS, Error, Operation
from shardline_router.api.reference.v1_replies import AnthropicError, OpenAIError
from shardline_router.api.status import VERSION
from shardline_router.config import RouterConfig

Json = dict[str, Any]

BODY_ERRORS = {
    "400": f"The body is not JSON, or is nested over {MAX_DEPTH} levels deep",
    "404": "`model` names neither the model nor one of its adapters",
    "408": "The body stopped arriving",
    "413": "The body is over --payload-limit",
    "422": "A field is wrong; the message names it and its limit",
    "424": "Generation failed",
    "429": "The server is full; try again shortly",
    "500": "An unexpected fault; the server's log has the cause",
}


def make_document(routes: Iterable[web.AbstractRoute], config: RouterConfig) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for route in routes:
        operation = OPERATIONS.get(route.handler.__name__)
        if operation and route.resource and route.method != "HEAD":
            path, method = route.resource.canonical, route.method.lower()
            described = _describe(path, operation, needs_key(config, route), schemas)
            paths.setdefault(path, {})[method] = described
    components: Json = {"schemas": schemas.components}
    if config.api_key is not None:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    about = "A language model server. `null` means unset, and unknown fields are passed over."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": VERSION, "description": about},
        "paths": paths,
        "components": components,
    }


class _Schemas:
    """All are made in one call, which is how msgspec keeps apart two types of the same name."""

    def __init__(self) -> None:
        used = (t for o in OPERATIONS.values() for t in (*o.bodies, *o.replies, *o.events))
        types = [Error, OpenAIError, AnthropicError, *dict.fromkeys(used)]
        made, self.components = schema_components(types, ref_template="#/components/schemas/{name}")
        self._by_type = dict(zip(types, made, strict=True))
        # msgspec has no type for a union of objects that carry no tag.
        instances = self.components[vertex.VertexBody.__name__]["properties"]["instances"]
        instances["items"] = self.any_of(list(vertex.SHAPES.values()))

    def any_of(self, types: Sequence[Any]) -> Json:
        found = [self._by_type[each] for each in types]
        return found[0] if len(found) == 1 else {"anyOf": found}

    def as_json(self, types: Sequence[Any], **more: object) -> Json:
        return {"application/json": {"schema": self.any_of(types), **more}}


def _describe(path: str, operation: Operation, is_guarded: bool, schemas: _Schemas) -> Json:
    error_type: type = OpenAIError if path.startswith("/v1/") else Error
    described: Json = {"summary": operation.summary}
    errors = {}
    if "{id}" in path:
        described["parameters"] = [
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
        errors["404"] = "There is no such model"
    if operation.needs_shard:
        errors["503"] = "No shard is ready, or the server is draining"
    if operation.bodies:
        content = schemas.as_json(operation.bodies, example=operation.example)
        described["requestBody"] = {"required": True, "content": content}
        errors |= BODY_ERRORS
    if path.startswith(anthropic_errors.ROUTE):
        error_type = AnthropicError
        errors["400"] += f". {errors.pop('422')}"
        errors["500"] = f"{errors.pop('424')}. {errors['500']}"
    if is_guarded:
        described["security"] = [{"key": []}]
        errors["401"] = "The API key is missing or wrong"
    described["responses"] = {"200": _success(operation, error_type, schemas)} | {
        status: {"description": cause, "content": schemas.as_json([error_type])}
        for status, cause in sorted(errors.items())
    }
    return described


def _success(operation: Operation, error_type: type, schemas: _Schemas) -> Json:
    content = schemas.as_json(operation.replies) if operation.replies else {}
    if operation.is_text:
        content["text/plain"] = {"schema": {"type": "string"}}
    if operation.events:
        as_json = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": schemas.any_of([*operation.events, error_type]),
        }
        data = {"anyOf": [{"const": "[DONE]"}, as_json]} if operation.can_say_done else as_json
        event = {"type": "object", "required": ["data"], "properties": {"data": data}}
        content["text/event-stream"] = {"schema": event}
    return {"description": "Success"} | ({"content": content} if content else {})
