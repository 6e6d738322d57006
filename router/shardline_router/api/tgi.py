"""TGI's own routes: /generate, /generate_stream, / and /tokenize."""

import re
from contextlib import AbstractAsyncContextManager
from functools import partial
from statistics import fmean

from aiohttp import web

from shardline_router.api.bodies import generating, read_body
from shardline_router.api.events import Send, stream_events
from shardline_router.api.http import (
    PIPELINE,
    compute_headers,
    error_body,
    for_each_token,
    json_reply,
    timing_headers,
)
from shardline_router.api.located import send_located
from shardline_router.api.tgi_bodies import GenerateBody
from shardline_router.api.tgi_replies import GenerateReply, stream_event, whole_reply
from shardline_router.errors import Invalid
from shardline_router.following import Generation
from shardline_router.generation import Completion, Event, TextPrompt
from shardline_router.model import ServedModel

routes = web.RouteTableDef()

IMAGE = re.compile(r"!\[\]\((?:https?://|data:)")


@routes.post("/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    reply, headers = await complete(request, await read_body(request, GenerateBody))
    return json_reply(reply, headers=headers)


@routes.post("/generate_stream")
async def generate_stream(request: web.Request) -> web.StreamResponse:
    return await _stream(request, await read_body(request, GenerateBody))


@routes.post("/")
async def generate_as_pipeline(request: web.Request) -> web.StreamResponse:
    return await answer_as_pipeline(request, await read_body(request, GenerateBody))


async def answer_as_pipeline(request: web.Request, body: GenerateBody) -> web.StreamResponse:
    """As transformers' pipelines do: with a list, and by default with the prompt too."""
    body.parameters = options = body.options
    if options.return_full_text is None:
        tag = request.app[PIPELINE].model().pipeline_tag
        options.return_full_text = tag in (None, "text-generation")
    if body.stream:
        return await _stream(request, body)
    reply, headers = await complete(request, body)
    return json_reply([reply], headers=headers)


async def complete(
    request: web.Request, body: GenerateBody
) -> tuple[GenerateReply, dict[str, str]]:
    """A whole reply, and its headers."""
    async with _generating(request, body) as generation:
        best, *others = sorted(await generation.completions(), key=_mean_logprob, reverse=True)
        headers = compute_headers(request, len(body.inputs)) | timing_headers(generation, [best])
        parts = body, _max_new_tokens(generation), best, others
        if body.options.details or body.options.decoder_input_details:
            return await for_each_token([best, *others], whole_reply, *parts), headers
        return whole_reply(*parts), headers


def _mean_logprob(completion: Completion) -> float:
    return fmean(token.logprob for token in completion.tokens)


async def _stream(request: web.Request, body: GenerateBody) -> web.StreamResponse:
    if body.options.decoder_input_details:
        raise Invalid("`decoder_input_details` cannot be used on a stream.")
    if body.options.num_candidates > 1:
        raise Invalid("`best_of` above 1 cannot be used on a stream.")
    async with _generating(request, body) as generation:
        headers = compute_headers(request, len(body.inputs))
        produce = partial(_send_tokens, body, generation)
        return await stream_events(request, headers, produce, error_body)


async def _send_tokens(body: GenerateBody, generation: Generation, send: Send) -> None:
    texts, max_new_tokens = [], _max_new_tokens(generation)

    def on_event(_: int, event: Event) -> None:
        if token := event.token:
            texts.append(token.text)
            send(stream_event(body, max_new_tokens, token, event.finish, texts))

    await generation.follow(on_event)


def _max_new_tokens(generation: Generation) -> int:
    return generation.jobs[0].request.max_new_tokens


def _generating(
    request: web.Request, body: GenerateBody
) -> AbstractAsyncContextManager[Generation]:
    """Each candidate of `best_of` is a request of its own, with a place and a seed of its own."""
    pipeline, options = request.app[PIPELINE], body.options
    most = min(pipeline.config.max_best_of, pipeline.config.sure_places)
    if options.num_candidates > most:
        raise Invalid(f"`best_of` is {options.best_of}, but must be <= {most}.")
    # To a text model this is Markdown like any other. One that was made to see would be asked
    # about a picture that it has not been shown.
    if IMAGE.search(body.inputs) and _was_made_for_images(pipeline.model()):
        raise Invalid(
            "`inputs` holds an image, as `![](...)`, but only this model's text part is served. "
            "Send only text."
        )
    prompts = [TextPrompt(body.inputs, options.truncate)] * options.num_candidates
    return generating(request, prompts, options.translate())


def _was_made_for_images(model: ServedModel) -> bool:
    return any(decision["value"].endswith("without images") for decision in model.decisions)


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.StreamResponse:
    pipeline, text = request.app[PIPELINE], (await read_body(request, GenerateBody)).inputs
    pipeline.check_ready()
    with pipeline.unfinished():
        return await send_located(request, pipeline.model().encoder, text)
