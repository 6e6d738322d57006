"""TGI's own routes: /generate, /generate_stream, / and /tokenize."""

from functools import partial
from typing import Any

from aiohttp import web
from msgspec import Struct

from shardline_router.api.bodies import generating, read_body
from shardline_router.api.events import Send, stream_events
from shardline_router.api.fields import (
    Count,
    CountOrZero,
    Fraction,
    Penalty,
    Positive,
    Stop,
    Text,
    refuse_unsupported,
    stop_list,
    unsigned_seed,
)
from shardline_router.api.http import (
    PIPELINE,
    compute_headers,
    error_body,
    json_reply,
    timing_headers,
)
from shardline_router.api.located import send_located
from shardline_router.errors import Invalid
from shardline_router.generation import (
    Candidate,
    Completion,
    Event,
    Finish,
    FinishReason,
    Parameters,
    Sampling,
    TextPrompt,
    Token,
)
from shardline_router.pipeline import Generation

routes = web.RouteTableDef()


class GenerateParameters(Struct):
    do_sample: bool | None = None
    temperature: Positive | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: int | None = None
    max_new_tokens: Count | None = None
    stop: Stop = None
    ignore_eos: bool | None = None
    truncate: Count | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: CountOrZero | None = None
    best_of: Count | None = None
    grammar: Any = None
    watermark: bool | None = None
    adapter_id: str | None = None

    def translate(self) -> Parameters:
        refuse_unsupported(
            best_of=self.best_of not in (None, 1),
            grammar=self.grammar is not None,
            watermark=self.watermark,
            adapter_id=self.adapter_id,
        )
        shapes_draw = {self.temperature, self.top_p, self.typical_p} - {None, 1} or self.top_k
        sampling = Sampling(
            temperature=(self.temperature or 1) if self.do_sample or shapes_draw else 0,
            top_k=self.top_k,
            top_p=self.top_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=unsigned_seed(self.seed),
        )
        return Parameters(
            sampling=sampling,
            max_new_tokens=self.max_new_tokens,
            stop=stop_list(self.stop),
            keep_stop_text=True,
            ignore_eos=bool(self.ignore_eos),
            top_n_tokens=self.top_n_tokens or 0,
            prompt_logprobs=bool(self.decoder_input_details),
            sampler_logprobs=True,
        )


class GenerateBody(Struct):
    inputs: Text
    parameters: GenerateParameters | None = None
    stream: bool | None = None  # only / reads this


@routes.post("/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, GenerateBody), stream=False)


@routes.post("/generate_stream")
async def generate_stream(request: web.Request) -> web.StreamResponse:
    return await _answer(request, await read_body(request, GenerateBody), stream=True)


@routes.post("/")
async def generate_as_pipeline(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, GenerateBody)
    return await _answer(request, body, stream=bool(body.stream), as_pipeline=True)


async def _answer(
    request: web.Request, body: GenerateBody, *, stream: bool, as_pipeline: bool = False
) -> web.StreamResponse:
    """`as_pipeline` follows transformers' pipelines: a list, and by default the prompt too."""
    pipeline = request.app[PIPELINE]
    options = body.parameters or GenerateParameters(do_sample=True)
    if stream and options.decoder_input_details:
        raise Invalid("`decoder_input_details` cannot be used on a stream.")
    prompt = TextPrompt(body.inputs, options.truncate)

    async with generating(request, [prompt], options.translate()) as generation:
        full_text = options.return_full_text
        if full_text is None:
            full_text = as_pipeline and pipeline.model().pipeline_tag in (None, "text-generation")
        lead = body.inputs if full_text else ""
        headers = compute_headers(request, len(body.inputs))
        if stream:
            produce = partial(_send_tokens, generation, lead, bool(options.details))
            return await stream_events(request, headers, produce, error_body)

        [completion] = await generation.completions()
        reply: dict[str, Any] = {"generated_text": lead + completion.text}
        if options.details or options.decoder_input_details:
            reply["details"] = _details(generation, completion)
        headers |= timing_headers(generation, [completion])
        return json_reply([reply] if as_pipeline else reply, headers=headers)


async def _send_tokens(generation: Generation, lead: str, with_details: bool, send: Send) -> None:
    texts = [lead]

    def on_event(_: int, event: Event) -> None:
        if (token := event.token) is None:
            return
        texts.append(token.text)
        content: dict[str, Any] = {
            "index": token.position + 1,
            "token": _token(token),
            "generated_text": None,
            "details": None,
        }
        if token.top:
            content["top_tokens"] = [_candidate(each) for each in token.top]
        if finish := event.finish:
            content["generated_text"] = "".join(texts)
            if with_details:
                length = {"input_length": finish.prompt_tokens}
                content["details"] = _ending(generation, finish) | length
        send(content)

    await generation.follow(on_event)


def _details(generation: Generation, completion: Completion) -> dict[str, Any]:
    prefill = [
        {"id": t.id, "text": t.piece, "logprob": t.logprob} for t in completion.prompt_tokens
    ]
    details = _ending(generation, completion.finish)
    details |= {"prefill": prefill, "tokens": [_token(token) for token in completion.tokens]}
    if completion.tokens[0].top:
        details["top_tokens"] = [[_candidate(c) for c in token.top] for token in completion.tokens]
    return details


def _ending(generation: Generation, finish: Finish) -> dict[str, Any]:
    # TGI tests the length first, so that is the reason whatever else the last token did.
    is_full = finish.generated_tokens == generation.jobs[0].request.max_new_tokens
    return {
        "finish_reason": FinishReason.LENGTH if is_full else finish.reason,
        "generated_tokens": finish.generated_tokens,
        "seed": finish.seed,
    }


def _token(token: Token) -> dict[str, Any]:
    # Clients join the texts of the tokens that are not special, so one that releases waiting text
    # must not be marked as special.
    special = token.special and not token.text
    text = token.piece if special else token.text
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": special}


def _candidate(token: Candidate) -> dict[str, Any]:
    return {"id": token.id, "text": token.piece, "logprob": token.logprob, "special": token.special}


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.StreamResponse:
    pipeline, body = request.app[PIPELINE], await read_body(request, GenerateBody)
    with pipeline.admit(1) as model:
        return await send_located(request, model, body.inputs)
