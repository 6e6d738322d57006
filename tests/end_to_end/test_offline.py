"""`LLM`, `batch`, `chat` and `bench`, as a user runs them."""

import codecs
import json
import signal
import subprocess
import sys

import psutil
import pytest

import shardline
from shardline.callers.bench import percentiles
from tests.support import tokenizers
from tests.support.adapters import save_adapters
from tests.support.models import POISON
from tests.support.processes import Process, clean_environment, have_ended, wait_until

ASK = [{"role": "user", "content": "Rain?"}]
QUICK = {"skip_self_check": True, "device": "cpu"}


def shardline_run(*words, typed=""):
    command = [sys.executable, "-m", "shardline", *map(str, words)]
    options = {"env": clean_environment(), "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, input=typed, check=False, **options)


def own_children():
    return {child.pid: child for child in psutil.Process().children()}


@pytest.fixture(scope="module")
def llm(scripted_model):
    with shardline.LLM(
        scripted_model, max_model_len=256, max_concurrent_requests=50, **QUICK
    ) as own:
        yield own


def test_each_prompt_gets_its_result_in_order_though_few_may_run_at_once(llm):
    ids = tokenizers.byte_level().encode(" red").ids
    results = llm.generate([" one", ids] * 60, max_tokens=3)
    assert [each.text for each in results] == [" two three four", " green blue"] * 60
    last = results[-1]
    assert (last.prompt_token_ids, last.token_ids[-1], last.finish_reason) == (
        ids,
        tokenizers.END,
        "stop",
    )
    assert len(last.logprobs) == 3
    assert all(-1 < each <= 0 for each in last.logprobs)
    assert llm.generate(" red", echo=True)[0].logprobs == last.logprobs
    assert llm.generate([]) == []


def test_a_chat_is_one_list_of_messages_or_several(llm):
    [one] = llm.chat(ASK)
    assert (one.text, len(one.token_ids), len(one.logprobs)) == (" south east west", 4, 4)
    assert [each.token_ids for each in llm.chat([ASK, ASK], max_tokens=1)] == [
        one.token_ids[:1]
    ] * 2


def test_a_failure_names_its_prompt_and_the_model_goes_on(llm):
    for bad, cause in ("1" * 300, "at most 255 tokens"), (POISON, "NaN"):
        with pytest.raises(shardline.RequestFailed, match=f"Prompt 1: .*{cause}"):
            llm.generate([" one", bad])
    with pytest.raises(TypeError, match="max_new_tokens"):
        llm.generate(" one", max_new_tokens=1)
    with pytest.raises(ValueError, match="`n`"):
        llm.chat(ASK, n=2)
    assert llm.generate(" red")[0].text == " green blue"


def test_what_cannot_start_says_why_and_leaves_no_process(tmp_path):
    before = own_children().keys()
    for settings, cause in ({"port": 1}, "no setting 'port'"), ({"dtype": "x"}, "dtype is 'x'"):
        with pytest.raises(shardline.UsageError, match=cause):
            shardline.LLM(tmp_path, **settings)
    with pytest.raises(shardline.Refusal, match=r"config\.json"):
        shardline.LLM(tmp_path, **QUICK)
    assert own_children().keys() <= before


def test_vllms_settings_reach_a_reply_and_closing_ends_every_process(tiny_model, tmp_path):
    (template := tmp_path / "own.j2").write_text("{{ messages[0].content }}!")
    [adapter], _ = save_adapters(tiny_model, tmp_path, poet={"target_modules": ["down_proj"]})
    settings = {
        "chat_template": template,
        "lora_modules": [adapter],
        "served_model_name": ["a", "b"],
    }
    before = own_children()
    with shardline.LLM(tiny_model, dtype="auto", **settings, **QUICK) as own:
        started = {pid: child for pid, child in own_children().items() if pid not in before}
        base, tuned = (own.chat(ASK, model=name, max_tokens=2)[0] for name in ("b", "poet"))
        with pytest.raises(shardline.RequestFailed, match="has a, b, poet"):
            own.chat(ASK, model="c")
    assert tokenizers.byte_level().decode(base.prompt_token_ids) == "Rain?!"
    assert base.logprobs != tuned.logprobs
    assert (len(started), have_ended(started)) == (2, True)
    with pytest.raises(shardline.RequestFailed, match="closed"):
        own.generate("x")


def line(name, prompt=" red", **fields):
    body = {"prompt": prompt, "temperature": 0} | fields
    return json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}).encode()


def test_a_batch_that_is_killed_goes_on_with_no_row_lost_or_repeated(scripted_model, tmp_path):
    chat = {
        "custom_id": "chat",
        "url": "/v1/chat/completions",
        "body": {"messages": ASK, "top_p": 0},
    }
    odd = [b"{oops", b'"\xff"', line("hot", top_p=2), line("nan", POISON), line("s", stream=True)]
    lines = [json.dumps(chat).encode(), *odd, *(line(n, "x", max_tokens=20 + n) for n in range(60))]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(codecs.BOM_UTF8 + b"\r\n\r\n".join(lines))
    command = "batch", scripted_model, "-i", source, "-o", target, "--max-batch-size", 4
    with Process(*command) as first:
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 7, 120)
        first.popen.send_signal(signal.SIGSTOP)  # so that it cannot finish
        children = first.children()
        assert "Another run is writing" in shardline_run(*command).stderr
        first.popen.kill()
        wait_until(lambda: have_ended(children))
    kept = b"".join(target.read_bytes().splitlines(keepends=True)[:8])
    target.write_bytes(kept[:-9])

    with Process(*command) as second:
        assert second.wait_for_exit() == 0
        assert "7 of 66 rows are in" in second.log
    whole = target.read_bytes()
    assert whole.startswith(kept.rsplit(b"\n", 2)[0])
    rows = [*map(json.loads, whole.splitlines())]
    assert [row["custom_id"] for row in rows] == ["chat", None, None, "hot", "nan", "s", *range(60)]
    assert rows[0]["response"]["body"]["choices"][0]["message"]["content"] == " south east west"
    causes = "Line 3: ", "Line 5: ", "top_p", "NaN", "`stream`"
    assert all(
        cause in row["error"]["message"] for cause, row in zip(causes, rows[1:], strict=False)
    )
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows[6:]]
    assert texts == ["x" * (20 + n) for n in range(60)]

    assert shardline_run(*command).returncode == 0
    source.write_bytes(b"\n".join(lines))
    assert "is no answer to this input" in shardline_run(*command).stderr
    assert target.read_bytes() == whole


def test_a_batch_answers_a_row_for_anthropics_route(scripted_model, tmp_path):
    body = {"model": "m", "messages": ASK, "max_tokens": 8, "temperature": 0}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/messages", "body": body}))
    shardline_run("batch", scripted_model, "-i", source, "-o", target, "--skip-self-check")
    content = json.loads(target.read_bytes())["response"]["body"]["content"]
    assert content == [{"type": "text", "text": " south east west"}]


def test_a_batch_never_writes_over_another_file(tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(line("a"))
    ended = shardline_run("batch", "m", "-i", source, "-o", source)
    assert (ended.returncode, source.read_bytes()) == (1, line("a"))
    assert "No such file" in shardline_run("batch", "m", "-i", tmp_path / "no", "-o", source).stderr


def test_chat_talks_to_a_url_and_remembers_until_told_not_to(scripted):
    ended = shardline_run("chat", f"{scripted.url}/v1/", typed="Hi\n\nHi\n/new\nHi")
    assert (ended.returncode, ended.stdout) == (0, " south east west\n" * 3)
    lengths = [each.split()[0] for each in scripted.log.split("prompt_tokens=")[-3:]]
    assert lengths[0] == lengths[2] != lengths[1]
    assert "cannot change a server" in shardline_run("chat", scripted.url, "--dtype=half").stderr


@pytest.mark.slow
def test_chat_starts_a_model_of_its_own(scripted_model):
    ended = shardline_run("chat", scripted_model, "--skip-self-check", typed="Hi\n")
    assert (ended.returncode, ended.stdout) == (0, " south east west\n")


def test_bench_counts_what_the_server_made(scripted):
    before = scripted.log.count("generated_tokens=7 ")
    ended = shardline_run("bench", scripted.url, "--requests=5", "--output-tokens=7", "--json")
    result = json.loads(ended.stdout)
    assert result["output_tokens_per_s"] == pytest.approx(7 * result["requests_per_s"])
    assert result["first_token_ms"]["p99"] <= result["request_ms"]["p99"]
    wait_until(lambda: scripted.log.count("generated_tokens=7 ") == before + 6)
    assert percentiles([n / 1000 for n in range(200, 0, -1)]) == pytest.approx(
        {"p50": 100, "p90": 180, "p99": 198}
    )
