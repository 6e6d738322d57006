import pytest
import transformers

from shardline_router.errors import TemplateFailed
from shardline_router.prompt.template import ChatTemplate
from tests.support import tokenizers

MESSAGES = [
    {"role": "system", "content": "Be <brief> & {{ kind }}."},
    {"role": "user", "content": " Où? "},
]
TEMPLATES = [
    tokenizers.TEMPLATE,
    "{% for m in messages %}\n  {% if loop.index > 5 %}{% break %}{% endif %}\n"
    "[{{ m['content'] | trim }}]{{ eos_token }}\n{% endfor %}\n",
    "{{ strftime_now('%Y') }}{% if tools is not none %}tools{% endif %}{% for m in messages %}"
    "{{ m.role | tojson }}{% generation %}{{ m.content }}{% endgeneration %}!{% endfor %}"
    "{{ messages[0] | tojson(indent=2) }}",
]


@pytest.mark.parametrize("source", TEMPLATES)
@pytest.mark.parametrize("begun", [None, "Well, ", "Well"])
def test_templates_render_as_in_transformers(source, begun):
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.byte_level(), chat_template=source, **specials
    )
    messages = MESSAGES + [{"role": "assistant", "content": begun}] * bool(begun)
    expected = reference.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=not begun,
        continue_final_message=bool(begun),
    )
    assert ChatTemplate(source, specials).render(messages) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{% for %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_run_says_why(source, message):
    with pytest.raises(TemplateFailed, match=message):
        ChatTemplate(source, {}).render(MESSAGES)


def test_a_template_that_loops_over_parts_is_given_parts():
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert ChatTemplate(source, {}).render(MESSAGES[1:]) == " Où? "


def test_variables_reach_the_template_as_data_and_stay_in_the_sandbox():
    variables = {"tone": "{{ 7 * 7 }}", "self": 1, "path": "{0.__class__.__mro__}"}
    assert ChatTemplate("{{ tone }}", {}).render(MESSAGES, None, variables) == "{{ 7 * 7 }}"
    with pytest.raises(TemplateFailed, match="unsafe"):
        ChatTemplate("{{ path.format(messages) }}", {}).render(MESSAGES, None, variables)


def test_a_variable_that_each_message_repeats_cannot_fill_the_memory():
    repeating = ChatTemplate("{% for m in messages %}{{ eos_token }}{% endfor %}", {})
    with pytest.raises(TemplateFailed, match="over 16777216 characters"):
        repeating.render(MESSAGES * 50, None, {"eos_token": "x" * 10**6})


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("shardline_router.prompt.template.MAX_RENDER_S", 0.01)
    source = (
        "{% for m in messages %}{{ messages | selectattr('role') | list | length }}{% endfor %}"
    )
    with pytest.raises(TemplateFailed, match="Send fewer messages"):
        ChatTemplate(source, {}).render(MESSAGES * 1000)
