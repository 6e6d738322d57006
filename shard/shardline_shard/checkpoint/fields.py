"""Check the fields of a JSON file against their types."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from shardline_shard.base.errors import Refusal

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


def convert(fields: object, kind: type[T], file: object) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(f"{file}: {error}. Mend that field, or export the model again.") from None


def stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
