"""Agent frameworks, LiteLLM and lm-evaluation-harness against a running server."""

import json
import socket
from typing import Literal

import pytest

from tests.support.chats import WEATHER, serve_agent

pytestmark = pytest.mark.clients

ASK = [{"role": "user", "content": "Rain?"}]
TOO_LONG = [{"role": "user", "content": "1" * 3000}]
NOTHING_REMOTE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file above it
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    """Switch the libraries' look-ups off, and fail the test if one is tried all the same."""
    for name, value in NOTHING_REMOTE.items():
        monkeypatch.setenv(name, value)
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    tried, resolve = [], socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            tried.append(host)
            raise OSError(f"{host} is not loopback")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert tried == []


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent"), "--max-total-tokens", 2048) as server:
        yield server


def test_litellm_chats_streams_calls_tools_and_reads_errors(agent):
    import litellm

    litellm.telemetry = False
    litellm.disable_hf_tokenizer_download = True
    options = {"model": "openai/tgi", "api_base": f"{agent.url}/v1", "api_key": "unused"}
    options |= {"messages": ASK, "temperature": 0, "num_retries": 0}
    assert litellm.completion(**options).choices[0].message.content == " south east west"

    usage = {"include_usage": True}
    chunks = list(litellm.completion(**options, tools=[WEATHER], stream=True, stream_options=usage))
    [choice] = litellm.stream_chunk_builder(chunks).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Zürich"}

    with pytest.raises(litellm.BadRequestError, match="top_p"):
        litellm.completion(**options, top_p=2)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**options | {"messages": TOO_LONG})


def test_langchain_knows_when_the_context_is_full(agent):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="tgi", base_url=f"{agent.url}/v1", api_key="unused").invoke(TOO_LONG)


def asking_twice(asked):
    """A tool whose first result is the scripted model's cue to call it again."""

    def weather(city: Literal["Zürich"]) -> str:
        """Look at the sky."""
        asked.append(city)
        return " red" if len(asked) % 2 == 0 else " dog"

    return weather


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_agents_sdk_runs_two_turns_of_two_calls_each(agent, api, streaming):
    import agents
    import openai

    client = openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key="unused", max_retries=0)
    asked, history = [], []
    helper = agents.Agent(
        "helper",
        instructions="Be brief.",
        model=getattr(agents, api)("tgi", client),
        model_settings=agents.ModelSettings(temperature=0),
        tools=[agents.function_tool(asking_twice(asked))],
    )
    for turn in (1, 2):
        if streaming:
            result = agents.Runner.run_streamed(helper, [*history, *ASK])
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(helper, [*history, *ASK])
        assert (result.final_output, asked) == (" green blue", ["Zürich"] * 2 * turn)
        history = result.to_input_list()


@pytest.mark.parametrize("streaming", [False, True])
def test_anthropics_tool_runner_calls_twice_and_answers(agent, streaming):
    import anthropic

    client, asked = anthropic.Anthropic(base_url=agent.url, api_key="unused", max_retries=0), []
    runner = client.beta.messages.tool_runner(
        model="tgi",
        max_tokens=99,
        system="Be brief.",
        messages=ASK,
        tools=[anthropic.beta_tool(asking_twice(asked))],
        stream=streaming,
        max_iterations=5,
        extra_body={"temperature": 0},
    )
    reply = runner.until_done()
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", " green blue")
    assert asked == ["Zürich"] * 2


@pytest.mark.parametrize("streaming", [False, True])
def test_a_langchain_agent_calls_a_tool_reads_its_result_and_answers(agent, streaming):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    asked = []

    def weather(city: Literal["Zürich"]) -> str:
        """Look at the sky."""
        asked.append(city)
        return " red" if streaming else " one"

    options = {"temperature": 0, "streaming": streaming, "max_retries": 0}
    model = ChatOpenAI(model="tgi", base_url=f"{agent.url}/v1", api_key="unused", **options)
    _, call, result, answer = create_agent(model, [weather]).invoke({"messages": ASK})["messages"]
    assert (asked, result.tool_call_id) == (["Zürich"], call.tool_calls[0]["id"])
    assert answer.content == (" green blue" if streaming else " two three four five six seven")


def test_lm_eval_scores_as_its_hf_back_end_does_cold_and_warm(tiny, tiny_model):
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    lead = " the quick brown fox jumps over the lazy dog and then" * 7  # several blocks of KV
    rows = [
        {"question": f"{lead} {word}", "options": ["red green", "two", "Zürich"], "label": n % 3}
        for n, word in enumerate(["one", "north", "stop", "hello", "five", "blue"])
    ]
    config = {
        "task": "colours",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "num_fewshot": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }

    def score(model):
        tasks = {"colours": ConfigurableTask(config=dict(config))}
        results = lm_eval.evaluate(model, tasks, bootstrap_iters=0, log_samples=True)
        answers = [r for sample in results["samples"]["colours"] for r in sample["filtered_resps"]]
        return results["results"]["colours"]["acc,none"], *zip(*answers, strict=True)

    accuracy, logprobs, are_greedy = score(
        HFLM(str(tiny_model), device="cpu", dtype="float32", add_bos_token=True)
    )
    ours = LocalCompletionsAPI(
        base_url=f"{tiny.url}/v1/completions",
        model=str(tiny_model),
        tokenizer_backend="huggingface",
        add_bos_token=True,
        batch_size=4,
        max_retries=1,
    )
    expected = (accuracy, pytest.approx(logprobs, abs=5e-3), are_greedy)
    assert len(logprobs) == 18
    assert score(ours) == expected
    usage = tiny.post("/v1/completions", {"prompt": lead, "max_tokens": 0}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 64
    assert score(ours) == expected
