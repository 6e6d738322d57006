"""Versions of the weights and of adapters, and what ranks tell one another about them.

A version's id is a hash of its content, and means the same on every shard. Its key names one
loading of it on this shard. The key of those that the shard started with is an adapter's name, or
empty for the weights.
"""

from dataclasses import dataclass

from msgspec import Struct

ID_LENGTH = 16


@dataclass(frozen=True, eq=False)
class Version:
    id: str
    key: str
    is_adapter: bool = False
    only_with: str | None = None  # the id of the weights that some of an adapter was computed from


class Load(Struct, tag=True):
    key: str
    path: str
    is_adapter: bool
    base_key: str  # of the weights that it goes with, or takes the place of
    expected_id: str = ""


class Loaded(Struct, tag=True):
    """A rank's answer. Only the first of each host works out the id."""

    key: str
    rank: int
    id: str = ""
    refusal: str = ""


class Drop(Struct, tag=True):
    key: str
