"""Every counter and histogram, under TGI's name where it has one."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate

from shardline_router.telemetry.instruments import (
    Histogram,
    Instrument,
    Number,
    Sample,
    family,
    labelled,
)

# TGI's bounds to the last bit, so that both servers' buckets add up during a migration.
SECONDS = [*accumulate([1.5] * 35, lambda bound, step: bound * step, initial=0.0001)][1:]
BATCH_SIZES = range(1, 1025)
METHODS = ("prefill", "decode")
FAILURES = "validation overloaded generation incomplete dropped template unavailable".split()


class Metrics:
    def __init__(self) -> None:
        self.requests, self.successes = Number(), Number()
        self.failures = {kind: Number() for kind in FAILURES}
        self.total_s, self.validation_s = Histogram(SECONDS), Histogram(SECONDS)
        self.queue_s, self.inference_s = Histogram(SECONDS), Histogram(SECONDS)
        self.mean_token_s = Histogram(SECONDS)
        self.first_token_s, self.between_tokens_s = Histogram(SECONDS), Histogram(SECONDS)

        self._limits = 0, 0
        self.input_length, self.output_length = Histogram(()), Histogram(())
        self.max_new_tokens = Histogram(())
        self.prompt_tokens, self.generated_tokens = Number(), Number()
        self.cached_tokens, self.prefix_hits = Number(), Number()
        self.drafted_tokens = Number()
        self.adapter_requests = defaultdict[str, Number](Number)
        self.adapter_tokens = defaultdict[str, Number](Number)
        self.resumes = {"lost": Number(), "drained": Number(), "stalled": Number()}

        self.steps, self.good_steps, self.failed_steps = (
            {method: Number() for method in METHODS} for _ in range(3)
        )
        self.step_s, self.forward_s, self.text_s = (
            {method: Histogram(SECONDS) for method in METHODS} for _ in range(3)
        )
        self.joins, self.prefill_size = Number(), Histogram(BATCH_SIZES)
        self.join_s, self.filter_s = Histogram(SECONDS), Histogram(SECONDS)

    def keep_adapters(self, names: Collection[str]) -> None:
        """Training loads a new one at every step, and their series must not pile up."""
        for counts in (self.adapter_requests, self.adapter_tokens):
            for name in counts.keys() - names:
                del counts[name]

    def set_limits(self, max_input_tokens: int, max_total_tokens: int) -> None:
        """The lengths' buckets divide the limits, so they begin again if those change."""
        if self._limits != (max_input_tokens, max_total_tokens):
            self._limits = max_input_tokens, max_total_tokens
            self.input_length, self.output_length, self.max_new_tokens = (
                Histogram([limit / 100 * part for part in range(1, 101)])
                for limit in (max_input_tokens, max_total_tokens, max_total_tokens)
            )

    def add_step(self, method: str, forward_s: float, text_s: float) -> None:
        self.steps[method].value += 1
        self.good_steps[method].value += 1
        self.step_s[method].observe(forward_s + text_s)
        self.forward_s[method].observe(forward_s)
        self.text_s[method].observe(text_s)

    def add_failed_step(self, method: str) -> None:
        self.steps[method].value += 1
        self.failed_steps[method].value += 1

    def text(self) -> Iterator[str]:
        for kind, rows in (("counter", self._counters()), ("histogram", self._histograms())):
            for name, (samples, meaning) in rows.items():
                yield from family(name, kind, meaning, samples)
        drafted, steps = self.drafted_tokens.value, self.generated_tokens.value
        skipped: list[Sample] = [("_sum", {}, drafted), ("_count", {}, steps - drafted)]
        yield from family(
            "tgi_request_skipped_tokens", "summary", "Steps that speculation saved", skipped
        )

    def _counters(self) -> dict[str, tuple[Iterator[Sample], str]]:
        return {
            "tgi_request_count": (self.requests.samples(), "Requests received"),
            "tgi_request_success": (self.successes.samples(), "Requests that finished"),
            "tgi_request_failure": (labelled("err", self.failures), "Requests that did not"),
            "tgi_batch_inference_count": (_by_method(self.steps), "Steps of the shards"),
            "tgi_batch_inference_success": (_by_method(self.good_steps), "Steps that ended"),
            "tgi_batch_inference_failure": (_by_method(self.failed_steps), "Shards lost at work"),
            "tgi_batch_concat": (
                labelled("reason", {"chunking": self.joins}),
                "Prefill calls that joined running requests",
            ),
            "shardline_prompt_tokens_total": (self.prompt_tokens.samples(), "Of finished requests"),
            "shardline_generated_tokens_total": (self.generated_tokens.samples(), "Tokens made"),
            "shardline_prefix_cached_tokens_total": (
                self.cached_tokens.samples(),
                "Prompt tokens that came from the prefix cache",
            ),
            "shardline_prefix_hits_total": (
                self.prefix_hits.samples(),
                "Finished requests that had any such tokens",
            ),
            "shardline_adapter_requests_total": (
                labelled("adapter", self.adapter_requests),
                "Requests that chose it",
            ),
            "shardline_adapter_tokens_total": (
                labelled("adapter", self.adapter_tokens),
                "Tokens that it made",
            ),
            "shardline_resumes_total": (
                labelled("reason", self.resumes),
                "Requests that were taken back from a shard, to go on elsewhere",
            ),
        }

    def _histograms(self) -> dict[str, tuple[Iterator[Sample], str]]:
        plain = {
            "tgi_request_duration": (self.total_s, "Seconds from arrival to the last token"),
            "tgi_request_validation_duration": (self.validation_s, "Seconds to check and tokenise"),
            "tgi_request_queue_duration": (self.queue_s, "Seconds until its first step"),
            "tgi_request_inference_duration": (self.inference_s, "Seconds after the queue"),
            "tgi_request_mean_time_per_token_duration": (self.mean_token_s, "Those, per token"),
            "tgi_request_input_length": (self.input_length, "Tokens in a prompt"),
            "tgi_request_generated_tokens": (self.output_length, "Tokens in a finished reply"),
            "tgi_request_max_new_tokens": (self.max_new_tokens, "Tokens that a reply may have"),
            "tgi_batch_next_size": (self.prefill_size, "Requests in a Prefill call"),
            "shardline_time_to_first_token_seconds": (self.first_token_s, "From arrival"),
            "shardline_time_between_tokens_seconds": (self.between_tokens_s, "Of one request"),
        }
        by_method = {
            "tgi_batch_inference_duration": (self.step_s, "Seconds for a step"),
            "tgi_batch_forward_duration": (self.forward_s, "Of those, to run and sample"),
            "tgi_batch_decode_duration": (self.text_s, "Of those, to make text of the tokens"),
            "tgi_batch_filter_duration": ({"decode": self.filter_s}, "Seconds for a Filter call"),
            "tgi_batch_concat_duration": ({"decode": self.join_s}, "Seconds to join a batch"),
        }
        return {name: (each.samples(), text) for name, (each, text) in plain.items()} | {
            name: (_by_method(each), text) for name, (each, text) in by_method.items()
        }


def _by_method(instruments: Mapping[str, Instrument]) -> Iterator[Sample]:
    return labelled("method", instruments)
