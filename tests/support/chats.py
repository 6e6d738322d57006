"""Small templates in each format of tool calls, and a model that calls tools and reasons."""

from contextlib import contextmanager
from itertools import pairwise

from tests.support import models, tokenizers
from tests.support.processes import Http

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_SHORT_IDS = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"


def _template(calls, prompt="assistant:"):
    return (
        _TOOLS + "{% for m in messages %}{{ m.role }}"
        "{% if m.role == 'tool' %} {{ m.name }} {{ m.tool_call_id }}{% endif %}: {{ m.content }}"
        "{% for c in m.tool_calls %}" + calls + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )


_HERMES_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
TEMPLATES = {
    "hermes": _template(_HERMES_CALL),
    "mistral list": _template(
        _SHORT_IDS + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        "{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last }}"
    ),
    "mistral args": _template(
        _SHORT_IDS + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}"
    ),
    "llama": _template(
        "{% if not loop.first %}{{ raise_exception('one call a turn') }}{% endif %}"
        "<|end_header_id|>{{ dict(name=c.function.name, parameters=c.function.arguments)|tojson }}"
    ),
    "plain": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('take turns') }}{% endif %}{{ m.role }}: {{ m.content }}<|end|>"
        "{% endfor %}assistant:"
    ),
}

CITY = {"type": "object", "properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Look at the sky.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}

# The scripted model sees only the prompt's last token, so the template ends with its cue: a tool's
# result, or a word that begins one of the scripts.
_CUE = (
    "assistant:{{ messages[-1].content if messages[-1].role == 'tool' "
    "else cue | default(' dog' if tools else ' north') }}"
)
THINK = {"cue": " lazy"}


@contextmanager
def serve_agent(folder, *flags):
    """It begins a call, which the grammar then completes, and goes on from a tool's result."""
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    models.save_scripted(folder, tokenizer)

    def add_scripts(tensors):
        head = tensors["lm_head.weight"]
        for script in (" dog<tool_call>", " lazy<think> brown</think> north"):
            for token_id, next_id in pairwise(tokenizer.encode(script).ids[1:]):
                head[:, token_id] = 0
                head[next_id, token_id] = 1
        head[tokenizers.EOS, tokenizer.token_to_id("</tool_call>")] = 1
        head[tokenizers.EOS] += 0.5  # the second choice, so that a grammar ends once it can

    models.edit_tensors(folder / "model.safetensors", add_scripts)
    named = {"default": _template("", _CUE), "tool_use": _template(_HERMES_CALL, _CUE) + "\n"}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    models.edit_json(folder / "tokenizer_config.json", chat_template=listed)
    with Http("serve", "--model-id", folder, *flags) as server:
        yield server.ready()
