"""One model over several processes: it matches transformers, and its ranks fail together."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from tests.support.engines import random_prompts
from tests.support.models import SMOLLM2, Reference, save_tiny
from tests.support.processes import Http, Shard, failure_of, have_ended, wait_until
from tests.support.ranks import faulty_rank

slow = pytest.mark.slow


def assert_serves(model, shard, prompts):
    def ask(prompt):
        request = pb.Request(prompt_ids=prompt, max_new_tokens=8, ignore_eos=True)
        return [token for output in shard.stub.Generate(request) for token in output.tokens]

    with ThreadPoolExecutor(len(prompts)) as pool:
        together = [*pool.map(ask, prompts)]
    reference = Reference(model)
    for prompt, tokens in zip(prompts, together, strict=True):
        reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    assert ask(prompts[0]) == together[0]


def spell_every_id(model, vocab_size):
    """Or the ids past the tokenizer's could not be chosen, whatever the padding did."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([f"<{i}>" for i in range(tokenizer.get_vocab_size(), vocab_size)])
    tokenizer.save(str(model / "tokenizer.json"))


@pytest.mark.parametrize("vocab_size", [128_257, 44_222])
@slow
def test_a_vocabulary_that_does_not_divide_matches_over_four(tmp_path, vocab_size):
    spell_every_id(save_tiny(tmp_path, vocab_size=vocab_size), vocab_size)
    inherited = {"RANK": "2", "WORLD_SIZE": "1", "MASTER_ADDR": "nowhere.invalid"}
    with Shard(tmp_path, "--num-shard", 4, env=inherited) as shard:
        prompts = [(vocab_size - 1, 0, vocab_size // 2, vocab_size // 4 + 1), *random_prompts([40])]
        assert_serves(tmp_path, shard.ready(), prompts)

        ranks = [psutil.Process(shard.popen.pid), *shard.children().values()]
        bound = {c.laddr.ip for rank in ranks for c in rank.net_connections() if c.laddr}
        assert len(ranks) == 4
        assert bound <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert not [m for rank in ranks for m in rank.memory_maps() if "/dev/shm" in m.path]

        children = shard.children()
        children["rank-2"].kill()
        assert "Rank 2 failed: it was killed" in failure_of(shard, children)


@slow
def test_smollm2s_nine_heads_match_over_two_and_pass_the_self_check():
    with Shard(SMOLLM2, "--num-shard", 2, "--dtype", "float32", self_check=True) as shard:
        assert_serves(SMOLLM2, shard.ready(), [(504, 3575, 282, 4649, 314), tuple(range(600, 640))])
        assert shard.describe().model.self_check == pb.SELF_CHECK_VERIFIED


@slow
def test_mixtral_matches_over_three(tmp_path):
    with Shard(save_tiny(tmp_path, "mixtral"), "--num-shard", 3) as shard:
        assert_serves(tmp_path, shard.ready(), random_prompts([3, 40]))


@slow
def test_64_heads_and_8_kv_heads_match_over_24(tmp_path):
    save_tiny(tmp_path, hidden_size=64, num_attention_heads=64, num_key_value_heads=8, head_dim=4)
    with Shard(tmp_path, "--num-shard", 24) as shard:
        assert_serves(tmp_path, shard.ready(), random_prompts([3, 40]))
        assert len(shard.children()) == 23


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_split_int8_server_loses_no_stream(scripted_model):
    flags = ("--num-shard", 2, "--quantize", "int8")
    with Http("serve", "--model-id", scripted_model, *flags) as server:
        children = server.ready().children()
        body = {"inputs": "x", "parameters": {"max_new_tokens": 300}}
        stream = server.post("/generate_stream", body, stream=True)
        next(lines := filter(None, stream.iter_lines()))
        for process in (server.popen, *children.values()):
            process.terminate()
        assert b"x" * 300 in [*lines][-1]
        assert server.wait_for_exit() == 0
        assert have_ended(children)


def test_a_frozen_rank_is_not_orphaned_when_serve_is_killed(tiny_model):
    with Http("serve", "--model-id", tiny_model, "--num-shard", 2) as server:
        rank = wait_until(lambda: server.children().get("rank-1"))
        wait_until(lambda: rank.num_threads() > 1)  # it has begun
        children = server.children()
        for child in children.values():
            child.send_signal(signal.SIGSTOP)
        server.popen.kill()
        wait_until(lambda: have_ended(children))


@slow
@pytest.mark.parametrize(
    ("function", "fault", "flags", "message"),
    [
        ("join", "raise OSError('no card')", (), "Rank 1 failed: OSError: no card"),
        ("Loader", "os.abort()", (), "Rank 1 failed: it was ended by a signal: Aborted"),
        ("follow", "raise ValueError('bad step')", (), "Rank 1 failed: ValueError: bad step"),
        ("join", "time.sleep(999)", ("--start-timeout", 15), "Rank 1 kept the others waiting"),
        (
            "Loader",
            "time.sleep(999)",
            ("--start-timeout", 15),
            "waiting. Start-up has been loading",
        ),
    ],
)
def test_a_rank_that_fails_or_sticks_while_starting_is_named(
    tiny_model, tmp_path, function, fault, flags, message
):
    env = faulty_rank(tmp_path, 1, function, fault)
    with Http("serve", "--model-id", tiny_model, "--num-shard", 2, *flags, env=env) as server:
        wait_until(lambda: "rank-1" in server.children())
        assert message in failure_of(server, server.children())


@slow
def test_a_rank_that_sticks_in_a_step_is_named(tiny_model, tmp_path):
    env = faulty_rank(tmp_path, 2, "follow", "args[2].spans[0].start and time.sleep(999)")
    with Shard(tiny_model, "--num-shard", 3, "--step-timeout", 2, env=env) as shard:
        shard.ready().stub.Prefill(pb.PrefillRequest(requests=[{"text": "x", "ignore_eos": True}]))
        assert "Rank 2 kept the others waiting. One step" in failure_of(shard, shard.children())


@slow
def test_a_frozen_rank_fails_even_an_idle_shard(tiny_model):
    with Shard(tiny_model, "--num-shard", 2) as shard:
        children = shard.ready().children()
        children["rank-1"].send_signal(signal.SIGSTOP)
        assert "Rank 1 gave no sign of life for 10 s" in failure_of(shard, children)


@slow
def test_a_split_shard_needs_no_dev_shm(tiny_model):
    script = 'mount -t tmpfs -o ro,size=4k none /dev/shm && exec "$@"'
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh")
    with Shard(
        tiny_model, "--num-shard", 2, command=(*private, sys.executable, "-m", "shardline")
    ) as shard:
        assert_serves(tiny_model, shard.ready(), random_prompts([300]))


def test_a_disk_that_hangs_fails_a_lone_shard_too(folder):
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    with Shard(folder, "--start-timeout", 1) as shard:
        assert "raise --start-timeout" in failure_of(shard, {})
