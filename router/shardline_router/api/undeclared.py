"""A field that a body does not declare is refused, is known to change no reply, or is logged."""

import logging
from collections.abc import Mapping
from typing import ClassVar

import msgspec
from msgspec import Raw, Struct

from shardline_router.errors import Unsupported

log = logging.getLogger(__name__)

MAX_LOGGED = 256  # names, since a caller chooses them
_EMPTY: tuple[object, ...] = (None, False, "", [], {})

_logged: set[str] = set()


class Accounted(Struct):
    # Each with the values that ask for nothing, beside the empty ones.
    REFUSED: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    HARMLESS: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def account_for(cls, data: bytes | Raw) -> None:
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        for name in sorted(fields.keys() - cls.HARMLESS - {*cls.__struct_fields__}):
            if name in cls.REFUSED:
                if msgspec.json.decode(fields[name]) not in (*_EMPTY, *cls.REFUSED[name]):
                    raise Unsupported(name)
            elif name[:64] not in _logged and len(_logged) < MAX_LOGGED:
                _logged.add(name[:64])
                log.warning("Requests have the unknown field %r, which is passed over", name[:64])


def refused(names: str, **neutral: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), ()) | {name: (value,) for name, value in neutral.items()}
