"""The body that TGI's own routes take, and its translation to ours."""

from msgspec import Struct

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
from shardline_router.api.grammars import GrammarField
from shardline_router.errors import Invalid
from shardline_router.generation import Parameters, Sampling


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
    grammar: GrammarField | None = None
    watermark: bool | None = None
    adapter_id: str | None = None

    @property
    def num_candidates(self) -> int:
        return self.best_of or 1

    def translate(self) -> Parameters:
        refuse_unsupported(watermark=self.watermark)
        shapes_draw = {self.temperature, self.top_p, self.typical_p} - {None, 1} or self.top_k
        samples = self.do_sample or shapes_draw
        if self.num_candidates > 1 and (not samples or self.seed is not None):
            raise Invalid(
                "`best_of` above 1 needs candidates that differ. Set `do_sample`, and no `seed`."
            )
        sampling = Sampling(
            temperature=(self.temperature or 1) if samples else 0,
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
            grammar=self.grammar.translate() if self.grammar else None,
            adapter=self.adapter_id or "",
        )


class GenerateBody(Struct):
    """A text to continue. Only / and /invocations read `stream`."""

    inputs: Text
    parameters: GenerateParameters | None = None
    stream: bool | None = None

    @property
    def options(self) -> GenerateParameters:
        return self.parameters or GenerateParameters(do_sample=True)

    @property
    def lead(self) -> str:
        """What goes before the generated text."""
        return self.inputs if self.options.return_full_text else ""
