from contextlib import ExitStack

import pytest

from tests.support.network import two_hosts


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def host(hosts):
    return hosts[0]


@pytest.fixture
def stack(hosts):
    with ExitStack() as stack:
        yield stack
