"""`make test` takes a few cases of each wide test, and `make test-slow` all the others."""

import pytest

# Between them, these have most kinds of layer, and every kind of state.
TYPICAL = ("gpt2", "qwen3_next", "gemma4_text", "gpt_oss", "nemotron_h", "deepseek_v3")


def mostly_slow(cases, *quick):
    assert all(each in cases for each in quick)
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case],
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
