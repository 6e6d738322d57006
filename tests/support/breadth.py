"""`make test` takes a few cases of each wide test, and `make test-slow` all the others."""

import pytest

# Between them, these have every kind of layer and of state.
TYPICAL = ("llama", "gemma3_text", "qwen3_next")


def mostly_slow(cases, *quick):
    assert all(each in cases for each in quick)
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case],
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
