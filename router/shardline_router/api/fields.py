"""The ranges of request fields that the dialects share."""

from typing import Annotated

from msgspec import Meta

from shardline_router.errors import Invalid

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(gt=0, lt=2**32)]
CountOrZero = Annotated[int, Meta(ge=0, lt=2**32)]
Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Stop = StopString | list[StopString] | None


def stop_list(stop: Stop) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []


def unsigned_seed(seed: int | None) -> int | None:
    """OpenAI's seeds are signed and TGI's are not; both have 64 bits."""
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise Invalid("`seed` must fit in 64 bits.")
    return None if seed is None else seed % 2**64


def refuse_unsupported(**is_used: object) -> None:
    """A field that we cannot honour is never passed over in silence."""
    for name, used in is_used.items():
        if used:
            raise Invalid(f"`{name}` is not supported. Leave it out.")
