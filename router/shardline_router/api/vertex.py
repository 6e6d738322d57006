"""Vertex AI's routes: /vertex, and the two that the platform names."""

import asyncio
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from shardline_router.api.bodies import read_body
from shardline_router.api.http import PIPELINE, json_reply
from shardline_router.api.openai import ChatBody, answer_chat
from shardline_router.api.shapes import first_shape
from shardline_router.api.status import health
from shardline_router.api.tgi import complete
from shardline_router.api.tgi_bodies import GenerateBody
from shardline_router.config import RouterConfig
from shardline_router.errors import Invalid, TooManyPrompts
from shardline_router.pacing import PACE

routes = web.RouteTableDef()

SHAPES: dict[str, type[GenerateBody | ChatBody]] = {"inputs": GenerateBody, "messages": ChatBody}


class VertexBody(Struct):
    instances: Annotated[list[Raw], Meta(min_length=1)]


class VertexReply(Struct):
    """The text for each instance, in their order."""

    predictions: list[str]


def add_named_routes(app: web.Application, config: RouterConfig) -> None:
    """A path that has a meaning keeps it: naming /generate is how one asks for raw predictions."""
    taken = {(r.method, r.resource.canonical) for r in app.router.routes() if r.resource}
    if (path := config.aip_health_route) and ("GET", path) not in taken:
        app.router.add_get(path, health)
    if (path := config.aip_predict_route) and ("POST", path) not in taken:
        app.router.add_post(path, predict)


@routes.post("/vertex")
async def predict(request: web.Request) -> web.StreamResponse:
    instances = (await read_body(request, VertexBody)).instances
    if len(instances) > (most := request.app[PIPELINE].config.sure_places):
        raise TooManyPrompts(
            f"`instances` has {len(instances)} entries, but can have at most {most}."
        )
    bodies = [await PACE.get().step(_read, *each) for each in enumerate(instances)]
    tasks = [asyncio.create_task(_predict(request, body)) for body in bodies]
    try:
        return json_reply(VertexReply(await asyncio.gather(*tasks)))
    finally:
        for task in tasks:  # once one has failed, nobody will read the others
            task.cancel()


def _read(index: int, instance: Raw) -> GenerateBody | ChatBody:
    try:
        body = first_shape(instance, SHAPES)
        if isinstance(body, ChatBody) and body.n not in (None, 1):
            raise Invalid("a prediction is one text, so `n` must be 1.")
    except Invalid as fault:
        raise Invalid(f"in `instances[{index}]`: {fault.args[0]}") from None
    return body


async def _predict(request: web.Request, body: GenerateBody | ChatBody) -> str:
    if isinstance(body, GenerateBody):
        reply, _ = await complete(request, body)
        return reply.generated_text
    answer = await answer_chat(request, replace(body, stream=False, stream_options=None))
    assert isinstance(answer, web.Response)
    message = msgspec.json.decode(answer.text or "")["choices"][0]["message"]
    if calls := message.get("tool_calls"):
        return msgspec.json.encode(calls).decode()
    return message["content"] or ""
