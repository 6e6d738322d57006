"""The replies of TGI's own routes, and their translation from ours."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from shardline_router.api.tgi_bodies import GenerateBody
from shardline_router.generation import Completion, Finish, FinishReason, Token


class PrefillToken(Struct, gc=False):
    """A token of the prompt. The first has no logprob."""

    id: int
    text: str
    logprob: float | None


class OutputToken(PrefillToken, gc=False):
    """A generated token, or a rival of one."""

    special: bool


class Ending(Struct):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None


class Trace(Ending, kw_only=True):
    prefill: list[PrefillToken]
    tokens: list[OutputToken]
    top_tokens: list[list[OutputToken]] | UnsetType = UNSET


class BestOfSequence(Trace, kw_only=True):
    """A candidate that lost."""

    generated_text: str


class Details(Trace, kw_only=True):
    best_of_sequences: list[BestOfSequence] | UnsetType = UNSET


class GenerateReply(Struct):
    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Ending):
    input_length: int


class StreamEvent(Struct, kw_only=True, gc=False):
    """One token. `generated_text` and `details` are null until the last."""

    index: int
    token: OutputToken
    top_tokens: list[OutputToken] | UnsetType = UNSET
    generated_text: str | None
    details: StreamDetails | None


def whole_reply(
    body: GenerateBody, max_new_tokens: int, best: Completion, others: Sequence[Completion]
) -> GenerateReply:
    reply = GenerateReply(body.lead + best.text)
    if body.options.details or body.options.decoder_input_details:
        losers = [
            BestOfSequence(**_trace(each, max_new_tokens), generated_text=body.lead + each.text)
            for each in others
        ]
        reply.details = Details(**_trace(best, max_new_tokens), best_of_sequences=losers or UNSET)
    return reply


def stream_event(
    body: GenerateBody, max_new_tokens: int, token: Token, finish: Finish | None, texts: list[str]
) -> StreamEvent:
    """`texts` are those of every token so far."""
    event = StreamEvent(
        index=token.position + 1,
        token=_output(token),
        top_tokens=_rivals(token) if token.top else UNSET,
        generated_text=None,
        details=None,
    )
    if finish:
        event.generated_text = body.lead + "".join(texts)
        if body.options.details:
            ending = _ending(finish, max_new_tokens)
            event.details = StreamDetails(**ending, input_length=finish.prompt_tokens)
    return event


def _trace(completion: Completion, max_new_tokens: int) -> dict[str, Any]:
    tokens = completion.tokens
    return _ending(completion.finish, max_new_tokens) | {
        "prefill": [PrefillToken(t.id, t.piece, t.logprob) for t in completion.prompt_tokens],
        "tokens": [_output(token) for token in tokens],
        "top_tokens": [_rivals(token) for token in tokens] if tokens[0].top else UNSET,
    }


def _ending(finish: Finish, max_new_tokens: int) -> dict[str, Any]:
    # TGI tests the length first, so that is the reason whatever else the last token did.
    is_full = finish.generated_tokens == max_new_tokens
    return {
        "finish_reason": FinishReason.LENGTH if is_full else finish.reason,
        "generated_tokens": finish.generated_tokens,
        "seed": finish.seed,
    }


def _output(token: Token) -> OutputToken:
    # Clients join the texts of the tokens that are not special, so one that releases waiting text
    # must not be marked as special.
    special = token.special and not token.text
    return OutputToken(token.id, token.piece if special else token.text, token.logprob, special)


def _rivals(token: Token) -> list[OutputToken]:
    return [OutputToken(each.id, each.piece, each.logprob, each.special) for each in token.top]
