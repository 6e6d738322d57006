"""Find one setting's value among its flags, its variables and the platforms' aliases."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline import values
from shardline.settings import ALIASES, Setting

log = logging.getLogger(__name__)

Flagged = Sequence[tuple[str, str]]  # each use of a flag: its spelling, and its text


class UsageError(Exception):
    """A setting is missing, malformed or at odds with another."""


@dataclass(frozen=True)
class Stated:
    value: Any
    source: str  # a flag or a variable


def read(setting: Setting, flagged: Flagged, environment: Mapping[str, str]) -> Stated | None:
    stated = _from_flags(setting, flagged) if flagged else _from_variables(setting, environment)
    for alias in ALIASES:
        if alias.name != setting.name or (flagged and not alias.meets_flag):
            continue
        if not (text := variable(environment, alias.variable)):
            continue
        if (value := _parse(alias.parse or setting.parse, alias.variable, text)) is None:
            continue
        if stated is None:
            stated = Stated(value, alias.variable)
        elif (merged := alias.merge(stated.value, value)) is None:
            raise UsageError(
                f"{stated.source} ({stated.value}) and {alias.variable} ({text}) differ, but name "
                "one setting. Keep one."
            )
        elif merged != stated.value:
            stated = Stated(merged, f"{alias.variable} over {stated.source}")
    return stated


def variable(environment: Mapping[str, str], name: str) -> str:
    """Empty if it is not set, or not set for us."""
    text = environment.get(name, "").strip()
    # Kubernetes sets NAME_PORT to a URL for each Service in the namespace.
    return "" if name.endswith("PORT") and "://" in text else text


def _from_flags(setting: Setting, flagged: Flagged) -> Stated:
    if setting.repeats:
        return _stated(setting, setting.flag, ",".join(text for _, text in flagged))
    # The last of a repeated flag counts, but two long names must agree.
    by_name = {setting.flag if len(flag) == 2 else flag: text for flag, text in flagged}
    first, *others = (_stated(setting, flag, text) for flag, text in by_name.items())
    if any(other.value != first.value for other in others):
        raise UsageError(f"{' and '.join(by_name)} differ, but name one setting. Keep one.")
    return first


def _from_variables(setting: Setting, environment: Mapping[str, str]) -> Stated | None:
    texts = {name: text for name in setting.variable_names if (text := variable(environment, name))}
    if not texts:
        return None
    (name, text), *others = texts.items()
    # Docker and Kubernetes put the container's name there, which may even be localhost.
    if name == "HOSTNAME" and not values.is_ip_address(text):
        log.info("HOSTNAME is not an IP address, so it is passed over.")
        return None
    beaten = (f" over {other}" for other, its_text in others if its_text != text)
    return Stated(_stated(setting, name, text).value, name + "".join(beaten))


def _stated(setting: Setting, source: str, text: str) -> Stated:
    if not setting.repeats:
        return Stated(_parse(setting.parse, source, text), source)
    parts = [part for part in text.split(",") if part.strip()] or [text]
    return Stated(tuple(_parse(setting.parse, source, part) for part in parts), source)


def _parse(parse: Callable[[str], object], source: str, text: str) -> object:
    try:
        return parse(text.strip())
    except ValueError as error:
        shown = re.sub(r"[^/]*:[^/]*@", "...@", text)  # a password in a URL
        raise UsageError(f"{source} is {shown!r}, but must be {error}.") from None
