"""SageMaker's routes: /ping and /invocations."""

from aiohttp import web

from shardline_router.api.bodies import read_with
from shardline_router.api.openai import ChatBody, CompletionBody, answer_chat, answer_completion
from shardline_router.api.shapes import first_shape
from shardline_router.api.status import health
from shardline_router.api.tgi import answer_as_pipeline
from shardline_router.api.tgi_bodies import GenerateBody

routes = web.RouteTableDef()
routes.get("/ping")(health)
routes.post("/ping")(health)

SHAPES: dict[str, type[GenerateBody | ChatBody | CompletionBody]] = {
    "inputs": GenerateBody,
    "messages": ChatBody,
    "prompt": CompletionBody,
}


@routes.post("/invocations")
async def invocations(request: web.Request) -> web.StreamResponse:
    body = await read_with(request, lambda data: first_shape(data, SHAPES))
    if isinstance(body, GenerateBody):
        return await answer_as_pipeline(request, body)
    if isinstance(body, ChatBody):
        return await answer_chat(request, body)
    return await answer_completion(request, body)
