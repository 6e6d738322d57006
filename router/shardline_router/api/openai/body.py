"""The request fields that chat and completions share."""

from typing import Annotated

from msgspec import Meta, Struct

from shardline_router.api.fields import (
    Count,
    CountOrZero,
    Fraction,
    Penalty,
    Positive,
    Stop,
    stop_list,
    unsigned_seed,
)
from shardline_router.api.grammars import GrammarField
from shardline_router.api.openai_errors import UnknownModel
from shardline_router.errors import Invalid
from shardline_router.generation import Parameters, Sampling
from shardline_router.model import ServedModel

PLACEHOLDER_MODELS = (None, "", "tgi", "dummy")  # what TGI's clients send when given no name
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=1024)] | None = None  # each chunk of a chat repeats it
    max_tokens: CountOrZero | None = None
    max_completion_tokens: CountOrZero | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Count | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[CountOrZero, Bias], Meta(max_length=1024)] | None = None
    seed: int | None = None
    stop: Stop = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: Count | None = None
    grammar: GrammarField | None = None
    response_format: GrammarField | None = None

    @property
    def length(self) -> int | None:
        if len(given := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Invalid("give `max_tokens` or `max_completion_tokens`, not both.")
        return next(iter(given), None)

    def translate(self, model: ServedModel) -> Parameters:
        if self.best_of not in (None, 1, self.n):
            raise Invalid("`best_of` is not supported on /v1. Ask for `n` choices with logprobs.")
        if self.grammar and self.response_format:
            raise Invalid("give `grammar` or `response_format`, not both.")
        grammar = self.grammar or self.response_format
        sampling = Sampling(
            temperature=1 if self.temperature is None else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=unsigned_seed(self.seed),
            logit_bias=self.logit_bias,
        )
        return Parameters(
            sampling,
            max_new_tokens=1 if self.length == 0 else self.length,  # that one is not reported
            stop=stop_list(self.stop),
            ignore_eos=bool(self.ignore_eos),
            grammar=grammar.translate() if grammar else None,
            adapter=self._adapter(model),
            num_choices=self.n or 1,
        )

    def _adapter(self, model: ServedModel) -> str:
        """Any name means the base model, unless it could be a misspelt adapter."""
        name = self.model or ""
        if name in model.adapters:
            return name
        if model.adapters and name not in (model.id, *PLACEHOLDER_MODELS):
            names = ", ".join([model.id, *model.adapters])
            raise UnknownModel(f"There is no model {name[:100]!r}. This server has {names}.")
        return ""
