"""Measure how far a probe is from what it should be, and say how far is too far."""

import math
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from shardline_shard.startup.selfcheck.reference import Distributions
from shardline_shard.startup.selfcheck.traffic import Probe

# For a probe's mean KL divergence, in nats. docs/models.md has the margins on both sides.
LIMITS = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2, "int8": 5e-2}
# The least rounding can send a token to another expert, which is no fault but moves that token a
# long way. So a mixture of experts is judged by its median, and more loosely.
EXPERTS_LIMITS = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 5e-2, "int8": 0.12}
for limits in (LIMITS, EXPERTS_LIMITS):
    limits |= {"fp8_e4m3fn": 0.12, "fp8_e5m2": 0.3}


@dataclass(frozen=True)
class Yardstick:
    precision: str
    has_experts: bool

    @property
    def limit(self) -> float:
        return (EXPERTS_LIMITS if self.has_experts else LIMITS)[self.precision]

    def against_reference(self, probe: Probe, reference: Distributions) -> float:
        """Over the reference's likeliest tokens, with all the rest as one more."""
        ours = probe.logprobs.gather(1, torch.tensor(reference.ids))
        return self._divergence(_with_rest(torch.tensor(reference.logprobs)), _with_rest(ours))

    def against_twin(self, probe: Probe, twin: Probe) -> float:
        """Up to the first token on which the two part ways."""
        count = len(list(takewhile(bool, map(eq, probe.generated_ids, twin.generated_ids)))) + 1
        count = min(count, len(twin.logits), len(probe.logits))
        return self._divergence(twin.logprobs[:count], probe.logprobs[:count])

    def describe(self, divergence: float) -> str:
        statistic = "median" if self.has_experts else "mean"
        return f"a {statistic} KL divergence of {divergence:.2g}, where the limit is {self.limit:g}"

    def _divergence(self, expected: Tensor, got: Tensor) -> float:
        by_token = (expected.exp() * (expected - got)).sum(dim=1).abs().nan_to_num(nan=math.inf)
        return (by_token.median() if self.has_experts else by_token.mean()).item()


def _with_rest(logprobs: Tensor) -> Tensor:
    logprobs = logprobs.double()
    # The floor is above float32's rounding of the total.
    rest = (1 - logprobs.exp().sum(dim=1, keepdim=True)).clamp(min=1e-5)
    return torch.cat([logprobs, rest.log()], dim=1)
