"""The request fields that chat and completions share: OpenAI's, TGI's and vLLM's."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from shardline_router.api.fields import (
    Count,
    CountOrZero,
    Fraction,
    Penalty,
    Positive,
    Stop,
    Text,
    stop_list,
    unsigned_seed,
)
from shardline_router.api.grammars import GrammarField, Schema, StructuredOutputs
from shardline_router.api.openai_errors import UnknownModel
from shardline_router.api.undeclared import Accounted, refused
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar, Parameters, Sampling
from shardline_router.model import ServedModel

PLACEHOLDER_MODELS = (None, "", "tgi", "dummy")  # what TGI's clients send when given no name
Bias = Annotated[float, Meta(ge=-100, le=100)]
Share = Annotated[float, Meta(ge=0, le=1)]
Name = Annotated[str, Meta(max_length=1024)]
Word = Annotated[str, Meta(pattern=r"\S", max_length=256)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Accounted, kw_only=True):
    """What the dialects of /v1 all take."""

    model: Name | None = None  # each chunk of a chat repeats it
    adapter_id: Name | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**32)] | None = None  # 0 and -1 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Fraction | None = None
    repetition_penalty: Positive | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[CountOrZero, Bias], Meta(max_length=1024)] | None = None
    seed: int | None = None
    stop: Stop = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None

    def shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingBody.__struct_fields__}


class CommonBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar = refused(
        "use_beam_search logits_processors prompt_embeds kv_transfer_params vllm_xargs "
        "mm_processor_kwargs media_io_kwargs structural_tag guided_whitespace_pattern "
        "logprob_token_ids repetition_detection",
        length_penalty=1,
    )
    HARMLESS: ClassVar = frozenset(
        "user safety_identifier metadata store service_tier prompt_cache_key request_id "
        "prompt_cache_retention prompt_cache_options prediction guided_decoding_backend".split()
    )

    max_tokens: CountOrZero | None = None
    max_completion_tokens: CountOrZero | None = None
    min_tokens: CountOrZero | None = None
    stream_options: StreamOptions | None = None
    n: Count | None = None
    best_of: Count | None = None
    grammar: GrammarField | None = None
    response_format: GrammarField | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: Text | None = None
    stop_token_ids: Annotated[list[CountOrZero], Meta(max_length=1000)] | None = None
    allowed_token_ids: Annotated[list[CountOrZero], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Word], Meta(max_length=256)] | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**32)] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: CountOrZero | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @property
    def length(self) -> int | None:
        if len(given := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Invalid("give `max_tokens` or `max_completion_tokens`, not both.")
        return next(iter(given), None)

    @property
    def truncate(self) -> int | None:
        if self.truncate_prompt_tokens == 0:
            raise Invalid("`truncate_prompt_tokens` must be at least 1, or -1 for as many as fit.")
        return self.truncate_prompt_tokens

    def translate(self, model: ServedModel) -> Parameters:
        if self.best_of not in (None, 1, self.n):
            raise Invalid("`best_of` is not supported on /v1. Ask for `n` choices with logprobs.")
        if self.prompt_logprobs is not None and self.stream:
            raise Invalid("`prompt_logprobs` cannot be used on a stream.")
        if self.spaces_between_special_tokens and self.skip_special_tokens is False:
            raise Invalid("`spaces_between_special_tokens` is not supported. Leave it out.")
        stated = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        own: dict[str, Any] = {"temperature": 1, **model.sampling_defaults}
        own |= {name: value for name, value in stated.items() if value is not None}
        own |= {"seed": unsigned_seed(self.seed), "top_k": max(0, own.get("top_k", 0)) or None}
        return Parameters(
            Sampling(**own),
            max_new_tokens=1 if self.length == 0 else self.length,  # that one is not reported
            min_new_tokens=self.min_tokens or 0,
            stop=stop_list(self.stop),
            stop_token_ids=self.stop_token_ids or (),
            keep_stop_text=bool(self.include_stop_str_in_output),
            ignore_eos=bool(self.ignore_eos),
            allowed_token_ids=[*dict.fromkeys(self.allowed_token_ids or ())],
            bad_words=self.bad_words or (),
            top_n_tokens=self.prompt_logprobs or 0,
            prompt_logprobs=self.prompt_logprobs is not None,
            shows_special_tokens=self.skip_special_tokens is False,
            spells_ids=bool(self.return_tokens_as_token_ids),
            sampler_logprobs=model.has_sampler_logprobs,
            grammar=self._grammar(),
            adapter=self._adapter(model),
            num_choices=self.n or 1,
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
        )

    def _grammar(self) -> Grammar | None:
        if self.grammar and self.response_format:
            raise Invalid("give `grammar` or `response_format`, not both.")
        older = self.guided_json, None, self.guided_regex, self.guided_choice, self.guided_grammar
        given = [own.translate() for own in (self.grammar, self.response_format) if own]
        for each in filter(None, (self.structured_outputs, StructuredOutputs(*older))):
            given += each.translate()
        if len(grammars := [*filter(None, given)]) > 1:
            raise Invalid(
                "give only one format, in `response_format`, `structured_outputs` or `guided_*`."
            )
        return next(iter(grammars), None)

    def _adapter(self, model: ServedModel) -> str:
        """Any name means the base model, unless it could be a misspelt adapter."""
        name = self.model or ""
        if name in model.adapters:
            if self.adapter_id not in (None, "", name):
                raise Invalid("`model` and `adapter_id` name different adapters. Give one.")
            return name
        has_adapters = model.adapters or model.takes_updates  # or had, until one was unloaded
        if has_adapters and name not in (*model.known_ids, *model.names, *PLACEHOLDER_MODELS):
            raise unknown_model(name, model)
        return self.adapter_id or ""


# For the other dialects, which refuse any of these that they do not declare.
CHAT_ONLY = CommonBody.REFUSED | refused(" ".join(CommonBody.__struct_fields__), n=1)


def unknown_model(name: str, model: ServedModel) -> UnknownModel:
    names = ", ".join([*model.names, *model.adapters])
    return UnknownModel(f"There is no model {name[:100]!r}. This server has {names}.")
