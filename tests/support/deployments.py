"""Run the images' entry point as a container would, on tiny models with real ones' shapes."""

import sys
from contextlib import contextmanager

import torch

from tests.support import tokenizers
from tests.support.hub import Hub
from tests.support.models import edit_json, save_tiny
from tests.support.network import on_a_lone_host
from tests.support.processes import Http, Process

ENTRY_POINT = (sys.executable, "-m", "shardline.entrypoint")


class Container(Http):
    def __init__(self, host, port, arguments, env):
        command = (*host.command, *ENTRY_POINT)
        Process.__init__(self, *arguments.split(), command=command, env=env, self_check=True)
        self._url = f"http://127.0.0.1:{port}"


@contextmanager
def container(folder, models, arguments, env, port):
    """On a host of its own, whose Hub has `models` by id. `folder`/data is its /data volume."""
    with on_a_lone_host() as host, Hub({id: {"main": m} for id, m in models.items()}) as hub:
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "data")}
        with Container(host, port, arguments, own | env) as server:
            server.hub = hub
            yield server


def save_llama(folder, heads, kv_heads, dtype="bfloat16", head_dim=4, **config):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config = {"hidden_size": 2 * heads, "spread": 0.1} | shape | config
    return save_tiny(folder, dtype=getattr(torch, dtype), **config)


def save_llama_3(folder, heads, **config):
    """With 8 KV heads, reserved tokens, three end tokens and no pad token."""
    tokenizer = tokenizers.byte_level()
    tokenizer.add_special_tokens([f"<|reserved_special_token_{n}|>" for n in range(250)])
    tokenizer.add_special_tokens(["<|eot_id|>"])
    size = tokenizer.get_vocab_size()
    own = {"vocab_size": size, "rope_theta": 5e5}
    save_llama(folder, heads, 8, **own | config)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in "config.json", "generation_config.json":
        edit_json(folder / name, eos_token_id=[tokenizers.EOS, tokenizers.END, size - 1])
    return folder


def assert_started(server, layout):
    server.ready()
    assert f"Layout: {layout}" in server.log
    assert server.get("/info").json()["self_check"] == "verified"
