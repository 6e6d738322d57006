"""OpenAI's routes, and TGI's /chat_tokenize, which takes the same body."""

import msgspec
from aiohttp import web

from shardline_router.api.bodies import read_body
from shardline_router.api.http import PIPELINE, json_reply
from shardline_router.api.located import send_located
from shardline_router.api.openai.chat_body import ChatBody
from shardline_router.api.openai.chat_reply import answer_chat
from shardline_router.api.openai.completion import CompletionBody, answer_completion
from shardline_router.api.openai_errors import error_body
from shardline_router.pacing import PACE
from shardline_router.prompt.conversation import write_chat

__all__ = ["ChatBody", "CompletionBody", "answer_chat", "answer_completion", "error_body", "routes"]

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    model = request.app[PIPELINE].model()
    base = {"id": model.id, "object": "model", "created": 0, "owned_by": model.id}
    adapters = [base | {"id": name, "parent": model.id} for name in model.adapters]
    return json_reply({"object": "list", "data": [base, *adapters]})


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    return await answer_completion(request, await read_body(request, CompletionBody))


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    return await answer_chat(request, await read_body(request, ChatBody))


@routes.post("/chat_tokenize")
async def chat_tokenize(request: web.Request) -> web.StreamResponse:
    pipeline, pace = request.app[PIPELINE], PACE.get()
    prompt = await pace.run((await read_body(request, ChatBody)).prompt)
    pipeline.check_ready()
    with pipeline.unfinished():
        model = pipeline.model()
        text, _ = await pace.in_thread(write_chat, model, prompt)
        del prompt  # a slow reader holds only what the room has counted
        before = b'{"templated_text":%b,"tokenize_response":' % await pace.step(
            msgspec.json.encode, text
        )
        return await send_located(
            request, model.encoder, text, is_raw=False, before=before, after=b"}"
        )
