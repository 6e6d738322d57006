"""Read server-sent events, and hold streams open."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

ENDLESS = {"inputs": "x", "parameters": {"max_new_tokens": 100_000}}


def events(reply):
    """The events of a whole stream, after a check of its framing."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["Content-Type"] == "text/event-stream"
    *frames, rest = reply.content.decode().split("\n\n")
    assert rest == ""
    frames = [frame for frame in frames if frame != ":"]  # keeps a quiet stream alive
    assert all(frame.startswith("data: ") and len(frame.splitlines()) == 1 for frame in frames)
    return [frame[6:] if frame == "data: [DONE]" else json.loads(frame[6:]) for frame in frames]


@contextmanager
def pending_request(server, path, body):
    """Send a request, read nothing, and hang up on leaving."""
    url, data = urlsplit(server.url), json.dumps(body).encode()
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection
