"""Faults to plant in the sampler, which the self-check must find."""

from unittest.mock import patch

import pytest
import torch

from shardline_shard.sampling import sampler
from shardline_shard.sampling.sampler import HUGE


def _wrapping(owner, name, wrong):
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments: wrong(real, *arguments))


def _with_setting(name, more):
    def wrong(choose, logits, kept, rows):
        value = getattr(rows, name)
        return choose(logits, kept, rows._replace(**{name: value + more * (value < HUGE)}))

    return lambda kind: _wrapping(sampler, "choose", wrong)


def _halved_logprobs(kind):
    report = kind.report
    return patch.object(kind, "report", staticmethod(lambda i, p, x: report(i, p / 2, x)))


def _with_changes(change):
    return lambda kind: _wrapping(
        sampler,
        "penalise",
        lambda real, x, places, both: real(x, places, torch.stack(change(both))),
    )


def _early_draw(kind):
    return _wrapping(kind, "draw", lambda real, self, fraction: real(self, fraction / 2))


def _no_masks(kind):
    return _wrapping(kind, "__init__", lambda real, self, scores, masks: real(self, scores, None))


# Each takes the device's kind of candidates. With the probe that the self-check must then blame.
SAMPLER_FAULTS = [
    pytest.param(_early_draw, "probe .*do not lead to", id="draw"),
    pytest.param(_with_setting("top_k", 180), "probe .*do not lead to", id="top-k"),
    pytest.param(_halved_logprobs, "probe .*with logprob", id="logprob"),
    *(
        pytest.param(fault, f"the probe of {label}", id=name, marks=pytest.mark.slow)
        for name, fault, label in [
            ("top-p", _with_setting("top_p", 0.15), "top-p"),
            ("typical-p", _with_setting("typical_p", 0.15), "typical-p"),
            ("repetition", _with_changes(lambda c: [c[0] * 0 + 1, c[1]]), "(top-p|bias)"),
            ("bias", _with_changes(lambda c: [c[0], c[1] * 0]), "(typical-p|bias)"),
            ("masks", _no_masks, "bias and masks"),
        ]
    ),
]
