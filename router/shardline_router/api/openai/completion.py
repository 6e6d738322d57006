"""A completion request, and its answer."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, cast

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardline_router.api.bodies import generating
from shardline_router.api.fields import CountOrZero, Text
from shardline_router.api.http import PIPELINE
from shardline_router.api.openai.body import CommonBody
from shardline_router.api.openai.reply import (
    check_size,
    finish_reason,
    new_envelope,
    prompt_logprobs,
    send_reply,
)
from shardline_router.errors import Invalid, SuffixNotSupported
from shardline_router.generation import (
    Candidate,
    Finish,
    IdsPrompt,
    Parameters,
    Parts,
    TextPrompt,
    Token,
)
from shardline_router.model import ServedModel
from shardline_router.pacing import PACE
from shardline_router.scheduling.job import Job


class CompletionBody(CommonBody):
    prompt: Text | Annotated[list[Text | CountOrZero | list[CountOrZero]], Meta(min_length=1)]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: CountOrZero | bool | None = None

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    def translate(self, model: ServedModel) -> Parameters:
        if self.suffix:
            raise SuffixNotSupported("`suffix` is not supported. Leave it out.")
        own = super().translate(model)
        return replace(
            own,
            top_n_tokens=max(own.top_n_tokens, int(self.logprobs or 0)),
            prompt_logprobs=own.prompt_logprobs or (bool(self.echo) and self.has_logprobs),
        )

    def entries(self) -> list[str | list[int]]:
        """One for each prompt."""
        given = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if (kinds := set(map(type, given))) == {int}:
            return [cast(list[int], given)]
        if int in kinds:
            raise Invalid("`prompt` mixes token ids with prompts. Put each prompt's ids in a list.")
        return cast(list[str | list[int]], given)


class TextChoice(Struct, omit_defaults=True, gc=False):
    index: int
    text: str
    logprobs: dict[str, Any] | None
    finish_reason: str | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Any] | None = None


async def answer_completion(request: web.Request, body: CompletionBody) -> web.StreamResponse:
    # Decoded ids take much room, so a burst of them must not all wait for a turn here.
    pipeline, entries = request.app[PIPELINE], PACE.get().at_once(body.entries)
    model = pipeline.choose_model(body.model, body.adapter_id)
    parameters = await PACE.get().run(body.translate, model)
    check_size(pipeline, len(entries), parameters.num_choices)
    truncate, adds = body.truncate, body.add_special_tokens is not False
    prompts = [
        IdsPrompt(e, truncate) if isinstance(e, list) else TextPrompt(e, truncate, adds)
        for e in entries
    ]

    async def echo_of(prompt: TextPrompt | IdsPrompt, ids: Sequence[int]) -> str:
        if isinstance(prompt, TextPrompt) and not truncate:
            return prompt.text
        return await pipeline.preparer.in_worker(model.encoder.decode, [*ids])

    async with generating(request, prompts, parameters) as generation:
        firsts = zip(prompts, generation.jobs[:: parameters.num_choices], strict=True)
        echoes = [await echo_of(p, j.request.prompt_ids) if body.echo else "" for p, j in firsts]
        writers = [
            TextWriter(index, echoes[index // parameters.num_choices], body, job)
            for index, job in enumerate(generation.jobs)
        ]
        envelope = new_envelope("text_completion", "cmpl", parameters.adapter or model.names[0])
        num_characters = sum(len(p.text) for p in prompts if isinstance(p, TextPrompt))
        return await send_reply(
            request, body, generation, envelope, writers, num_characters, usage_on_finish=True
        )


class TextWriter:
    def __init__(self, index: int, echo: str, body: CompletionBody, job: Job) -> None:
        self._index, self._echo, self._body, self.has_logprobs = (
            index,
            echo,
            body,
            body.has_logprobs,
        )
        self._unsent: Job | None = job  # whose prompt's ids go with the first write
        self._offset = self._num_sent = len(echo)

    def write(
        self,
        scored: Sequence[Candidate],
        tokens: Sequence[Token],
        finish: Finish | None,
        parts: Parts | None,
    ) -> TextChoice:
        body, echo, self._echo = self._body, self._echo, ""
        logprobs = None
        if self.has_logprobs:
            echoed = scored if body.echo else ()
            listed: list[Candidate | Token] = [*echoed, *tokens]
            logprobs = {
                "tokens": [token.piece for token in listed],
                "token_logprobs": [token.logprob for token in listed],
                "top_logprobs": [_top(token, int(body.logprobs or 0)) for token in listed],
                "text_offset": [*_prompt_offsets(echo, echoed), *self._offsets(tokens)],
            }
        text = echo + "".join([token.text for token in tokens])
        choice = TextChoice(self._index, text, logprobs, finish_reason(finish) if finish else None)
        if body.return_token_ids:
            choice.token_ids = [token.id for token in tokens]
            job, self._unsent = self._unsent, None
            choice.prompt_token_ids = [*job.request.prompt_ids] if job else None
        if body.prompt_logprobs is not None:
            choice.prompt_logprobs = prompt_logprobs(scored, body.prompt_logprobs)
        return choice

    def _offsets(self, tokens: Sequence[Token]) -> Iterator[int]:
        """Pieces count text that waits for a stop string, and texts count divided characters."""
        for token in tokens:
            yield self._offset
            self._num_sent += len(token.text)
            length = 0 if token.special else len(token.piece.strip("\N{REPLACEMENT CHARACTER}"))
            self._offset = max(self._offset + length, self._num_sent)


def _top(token: Candidate | Token, count: int) -> dict[str, float | None] | None:
    """The likeliest tokens and the one that is there. Of two that read alike, the likelier."""
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for each in token.top[:count]:
        top.setdefault(each.piece, each.logprob)
    top.setdefault(token.piece, token.logprob)
    return top


def _prompt_offsets(text: str, tokens: Sequence[Candidate]) -> Iterator[int]:
    """A token that is not spelled in the text (BOS, or part of a character) takes no room."""
    at = slack = 0
    for token in tokens:
        piece = token.piece
        if at == 0 and not text.startswith(piece):
            piece = piece.removeprefix(" ")  # which SentencePiece adds
        if (found := text.find(piece, at, at + slack + len(piece))) < 0:
            yield at
            slack += len(piece)
        else:
            yield found
            at, slack = found + len(piece), 0
