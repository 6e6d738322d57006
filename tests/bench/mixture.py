"""Requests of every kind, good and bad, and their replies in a form that can be compared."""

import json
from dataclasses import dataclass

from tests.support.tokenizers import TEXT

PATHS = ("/generate", "/generate_stream", "/", "/v1/completions", "/v1/chat/completions")
VARYING = ("created", "prompt_tokens_details")  # the second tells of the prefix cache


@dataclass(frozen=True)
class Call:
    path: str
    data: bytes
    status: int = 200


def good_call(rng):
    def prompt():
        shared = TEXT * rng.randrange(2)
        return " ".join([shared, *rng.choices(TEXT.split(), k=rng.randint(1, 60))])

    path, length, stream = rng.choice(PATHS), rng.randint(1, 64), rng.random() < 0.5
    options = {"seed": rng.randrange(2**32), "stop": rng.choice([[], [], ["e"], [" t", "aa"]])}
    options |= rng.choice([{}, {"temperature": 0.8}, {"temperature": 1.2, "top_p": 0.9}])
    options |= rng.choice([{}, {}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.5}])
    if path.startswith("/v1"):
        body = {"temperature": 0, "max_tokens": length, "stream": stream} | options
        if "chat" in path:
            body |= {"messages": [{"role": "user", "content": prompt()}], "logprobs": True}
        else:
            body["prompt"] = [prompt() for _ in range(rng.randint(1, 2))]
    else:
        options |= {"max_new_tokens": length, "details": True, "top_n_tokens": rng.choice([0, 2])}
        options["decoder_input_details"] = path == "/generate" and rng.random() < 0.3
        body = {"inputs": prompt(), "parameters": options, "stream": stream}
    return Call(path, json.dumps(body).encode())


def bad_calls():
    too_long = json.dumps({"inputs": "1" * 50_000}).encode()
    return [
        *(Call(path, data, 400) for path in PATHS for data in (b"", b'{"stream": tr', b"\xff\xfe")),
        *(Call(path, data, 422) for path in PATHS for data in (b"{}", b"[]", too_long)),
        Call("/generate_stream", b'{"inputs": "x", "parameters": {"temperature": -1}}', 422),
        Call("/v1/chat/completions", b'{"messages": [{"role": "pirate", "content": "x"}]}', 422),
        Call("/generate", b" " * 2_000_001, 413),
        Call("/nowhere", b"{}", 404),
    ]


def comparable(data):
    """A reply's events, or its one body, less what differs from one call to the next."""

    def steady(fields):
        varying = (*VARYING, "id") if "object" in fields else VARYING
        return {name: value for name, value in fields.items() if name not in varying}

    if not data.startswith((b"data: ", b":")):
        return [json.loads(data, object_hook=steady)]
    frames = [frame[6:] for frame in data.split(b"\n\n") if frame.startswith(b"data: ")]
    events = [json.loads(frame, object_hook=steady) for frame in frames if frame != b"[DONE]"]
    # The chunks of two prompts may interleave in any way.
    return sorted(events, key=lambda event: event.get("choices", [{}])[0].get("index", 0))
