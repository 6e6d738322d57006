"""Anthropic's Messages API."""

from aiohttp import web

from shardline_router.api.anthropic.body import MessagesBody
from shardline_router.api.anthropic.reply import answer_messages
from shardline_router.api.anthropic_errors import ROUTE
from shardline_router.api.bodies import read_body
from shardline_router.api.http import PIPELINE, json_reply
from shardline_router.pacing import PACE
from shardline_router.prompt.conversation import write_chat

routes = web.RouteTableDef()


@routes.post(ROUTE)
async def messages(request: web.Request) -> web.StreamResponse:
    return await answer_messages(request, await read_body(request, MessagesBody))


@routes.post(f"{ROUTE}/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    """Of a prompt of any length, since an agent asks this to learn that it has too many."""
    pipeline, pace = request.app[PIPELINE], PACE.get()
    body = await pace.run((await read_body(request, MessagesBody)).as_chat)
    prompt = await pace.run(body.prompt)
    pipeline.check_ready()
    with pipeline.unfinished():
        model, count = pipeline.model(), 0
        text, _ = await pace.in_thread(write_chat, model, prompt)
        async for stretch in pipeline.preparer.stretches(model, text):
            count += len(stretch.ids)
    return json_reply({"input_tokens": count})
