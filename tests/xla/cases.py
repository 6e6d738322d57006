"""Cases that only `make test-xla ARGS="-m slow"` runs."""

import pytest


def broad(*values, unless=False):
    return pytest.param(*values, marks=() if unless else pytest.mark.slow)
