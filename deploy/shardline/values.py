"""Read one setting's value from text. Each reader raises ValueError with what it expected."""

import ipaddress
import math
import os
import re
import ssl
import stat
from collections.abc import Callable
from pathlib import Path

from shardline_proto.telemetry.logs import read_filter

MAX_SOCKET_PATH_BYTES = 107
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])"
_CAST_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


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


def dtype(text: str) -> str | None:
    """None leaves it to the checkpoint."""
    vllms = {"auto": None, "half": "float16", "float": "float32"}
    if text.lower() in vllms:
        return vllms[text.lower()]
    return one_of("float32", "bfloat16", "float16", "auto")(text)


def kv_cache_dtype(text: str) -> str | None:
    """None leaves it to --dtype."""
    vllms = {"auto": None, "fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn"}
    if text.lower() in vllms:
        return vllms[text.lower()]
    return one_of("fp8_e4m3fn", "fp8_e5m2", "auto")(text)


def url(text: str) -> str:
    """A server's root, though people often give OpenAI's base."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text):
        raise ValueError("a URL such as http://127.0.0.1:3000")
    return text.rstrip("/").removesuffix("/v1")


def boolean(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def gpu_count(text: str) -> int | None:
    """SageMaker says 0 on a host that has none."""
    return count(0, 1024)(text) or None


def cast_type(text: str) -> str:
    name = one_of(*_CAST_TYPES, *_CAST_TYPES.values())(text.removeprefix("torch."))
    return _CAST_TYPES.get(name, name)


def tpu_quantization(text: str) -> str | None:
    choice = one_of("jetstream_int8", "int8", "true", "1", "false", "0")(text)
    return None if choice in ("false", "0") else "int8"


def log_filter(value: str) -> str:
    try:
        read_filter(text(value))
    except KeyError:
        raise ValueError(
            "debug, info, warn or error, or a list such as info,shardline_router=debug"
        ) from None
    return value


def collector(text: str) -> str:
    """As a URL, whose scheme says whether to use TLS."""
    match = re.fullmatch(rf"(?:(https?|grpc)://)?({_HOST})(?::(\d{{1,5}}))?/?", text)
    if not match or int(match[3] or 0) > 65535:
        raise ValueError("a collector's gRPC port, with no path: http://host:4317, or https://")
    scheme, usual_port = ("https", 443) if match[1] == "https" else ("http", 4317)
    return f"{scheme}://{match[2]}:{match[3] or usual_port}"


def folder(value: str) -> str:
    """It need not exist yet."""
    path = Path(os.path.expanduser(text(value)))  # noqa: PTH111 (Path's raises for an unknown user)
    for each in (path, *path.parents):
        if _file_type(each) not in (None, stat.S_IFDIR):
            raise ValueError(f"a folder, and {each} is a file")
    return value


def absolute_folder(value: str) -> str:
    """The same in every process. It need not exist yet, nor on a router's host."""
    return os.path.abspath(os.path.expanduser(folder(value)))  # noqa: PTH100, PTH111


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        return False
    return True


def hostname(text: str) -> str:
    """No name is ever resolved."""
    if text != "localhost" and not is_ip_address(text):
        raise ValueError("an IP address, or localhost")
    return "127.0.0.1" if text == "localhost" else text.strip("[]")


def address(text: str) -> str:
    if text.startswith("unix:///"):
        if len(text.removeprefix("unix://").encode()) > MAX_SOCKET_PATH_BYTES or set(text) & set(
            "#%?"
        ):
            raise ValueError(
                f"a socket path of at most {MAX_SOCKET_PATH_BYTES} bytes, without #, % or ?"
            )
        if _file_type(Path(text.removeprefix("unix://"))) not in (None, stat.S_IFSOCK):
            raise ValueError("the path of a socket, and another kind of file is there")
        return text
    match = re.fullmatch(rf"{_HOST}:(\d+)", text)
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


def _file_type(path: Path) -> int | None:
    try:
        return stat.S_IFMT(path.stat().st_mode)
    except OSError:
        return None


def _check_pem(path: str, label: str) -> None:
    if _file_type(Path(path)) not in (None, stat.S_IFREG, stat.S_IFDIR):
        raise ValueError("a regular file, not a pipe or a device")  # reading those may never end
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"the path of a file that can be read ({error.strerror})") from None
    if f"{label}-----".encode() not in data:
        raise ValueError(f"a PEM file that holds a {label.lower()}")
