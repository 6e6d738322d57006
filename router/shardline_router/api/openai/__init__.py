"""OpenAI's routes, and two that go with them: TGI's /chat_tokenize and vLLM's /detokenize."""

import msgspec
from aiohttp import web
from msgspec import Struct

from shardline_router.api.bodies import read_body
from shardline_router.api.fields import CountOrZero
from shardline_router.api.http import PIPELINE, json_reply
from shardline_router.api.located import send_located
from shardline_router.api.openai.body import unknown_model
from shardline_router.api.openai.chat_body import ChatBody
from shardline_router.api.openai.chat_reply import answer_chat
from shardline_router.api.openai.completion import CompletionBody, answer_completion
from shardline_router.api.openai.responses_body import ResponsesBody
from shardline_router.api.openai.responses_reply import answer_response
from shardline_router.api.openai_errors import error_body
from shardline_router.errors import Invalid
from shardline_router.model import ServedModel
from shardline_router.pacing import PACE
from shardline_router.prompt.conversation import write_chat

__all__ = [
    "ChatBody",
    "CompletionBody",
    "DetokenizeBody",
    "answer_chat",
    "answer_completion",
    "error_body",
    "routes",
]

routes = web.RouteTableDef()


class DetokenizeBody(Struct):
    tokens: list[CountOrZero]


def _cards(model: ServedModel) -> list[dict[str, object]]:
    base: dict[str, object] = {
        "object": "model",
        "created": 0,
        "owned_by": model.id,
    }
    base["max_model_len"] = model.max_total_tokens
    cards = [{"id": name, **base} for name in model.names]
    return cards + [{"id": name, **base, "parent": model.names[0]} for name in model.adapters]


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    return json_reply({"object": "list", "data": _cards(request.app[PIPELINE].model())})


@routes.get("/v1/models/{id:.+}")
async def model_card(request: web.Request) -> web.Response:
    model, name = request.app[PIPELINE].model(), request.match_info["id"]
    if card := next((card for card in _cards(model) if card["id"] == name), None):
        return json_reply(card)
    raise unknown_model(name, model)


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    pipeline, ids = request.app[PIPELINE], (await read_body(request, DetokenizeBody)).tokens
    pipeline.check_ready()
    model = pipeline.model()
    if len(ids) > model.max_total_tokens:
        raise Invalid(f"`tokens` has {len(ids)} ids, and the limit is {model.max_total_tokens}.")
    if (largest := max(ids, default=0)) >= model.vocab_size:
        raise Invalid(f"`tokens` has the id {largest}, but ids must be < {model.vocab_size}.")
    return json_reply({"prompt": await pipeline.preparer.in_worker(model.encoder.decode, ids)})


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    return await answer_response(request, await read_body(request, ResponsesBody))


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
