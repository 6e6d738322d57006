"""Read one setting's value from text. Each reader raises ValueError with what it expected."""

import ipaddress
import math
import re
import ssl
from collections.abc import Callable
from pathlib import Path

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


def fraction(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= 1):
        raise ValueError("a number above 0, up to 1")
    return float(text)


def route(text: str) -> str:
    if not re.fullmatch(r"/[^\s{}?#]*", text):
        raise ValueError("a path that begins with /")
    return text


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


def check_certificates(path: str) -> None:
    _check_pem(path, "CERTIFICATE")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError("a PEM file whose certificates are not damaged") from None


def check_key(path: str, certificate_path: str) -> None:
    def refuse_password() -> str:
        raise ValueError("a private key that has no password")

    _check_pem(path, "PRIVATE KEY")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate_path, path, refuse_password)
    except ssl.SSLError as error:
        reason = (error.reason or "damaged").lower().replace("_", " ")
        raise ValueError(f"the private key of its certificate ({reason})") from None


def _check_pem(path: str, label: str) -> None:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"the path of a file that can be read ({error.strerror})") from None
    if f"{label}-----".encode() not in data:
        raise ValueError(f"a PEM file that holds a {label.lower()}")
