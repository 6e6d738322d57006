"""Read one setting's value from text. Each reader raises ValueError with what it expected."""

import ipaddress
import math
import re
from collections.abc import Callable

MAX_SOCKET_PATH_BYTES = 107


def text(value: str) -> str:
    if not value:
        raise ValueError("a text that is not empty")
    return value


def count(least: int = 1, most: int = 2**32 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def number(least: float = 0) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (text.replace(".", "", 1).isdecimal() and least <= float(text) < math.inf):
            raise ValueError(f"a number, {least:g} or more")
        return float(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def boolean(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def hostname(text: str) -> str:
    """No name is ever resolved."""
    try:
        return "127.0.0.1" if text == "localhost" else str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        raise ValueError("an IP address, or localhost") from None


def address(text: str) -> str:
    if text.startswith("unix:///"):
        if len(text.removeprefix("unix://").encode()) > MAX_SOCKET_PATH_BYTES or set(text) & set(
            "#%?"
        ):
            raise ValueError(
                f"a socket path of at most {MAX_SOCKET_PATH_BYTES} bytes, without #, % or ?"
            )
        return text
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d+)", text)
    if not match or int(match[1]) > 65535:
        raise ValueError("host:port, or unix:///path")
    return text
