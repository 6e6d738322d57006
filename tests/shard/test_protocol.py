"""shard.proto's promises, to a direct client of a real shard process."""

import json
import math
import queue
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from tests.support.models import POISON
from tests.support.processes import Shard, wait_until
from tests.support.tools import grpcurl

COUNT = " two three four five six seven"


class Batch:
    def __init__(self, shard, *requests):
        self.stub, self.id, self.cursor = shard.stub, "", 0
        self.admissions = self.add(*requests)

    def add(self, *requests):
        reply = self.stub.Prefill(pb.PrefillRequest(batch_id=self.id, requests=requests))
        self.id = reply.batch_id
        return reply.admissions

    def peek(self):
        return self.stub.Decode(pb.DecodeRequest(batch_id=self.id, cursor=self.cursor))

    def decode(self):
        reply = self.peek()
        self.cursor = reply.cursor
        return reply

    def finish(self):
        """Each request's outputs, by id."""
        outputs = {}
        while True:
            reply = self.decode()
            for output in reply.outputs:
                outputs.setdefault(output.request_id, []).append(output)
            if not reply.num_unfinished:
                return outputs

    def filter(self, **fields):
        return self.stub.Filter(pb.FilterRequest(batch_id=self.id, **fields))


def text_of(outputs):
    return "".join(token.text for output in outputs for token in output.tokens)


def endless(request_id=0):
    return pb.Request(id=request_id, text="x", max_new_tokens=100_000)


def status_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()


@pytest.fixture
def shard(scripted_shard):
    yield scripted_shard
    wait_until(lambda: scripted_shard.describe().status.num_requests == 0)
    assert scripted_shard.describe().status.kv_tokens_used == 0


@pytest.fixture(scope="module")
def unix_shard(scripted_model, tmp_path_factory):
    address = f"unix://{tmp_path_factory.mktemp('socket')}/shard"
    with Shard(scripted_model, "--batch-lease", 1, listen=address) as shard:
        yield shard.ready()


def test_a_prompt_alone_is_a_whole_request(shard):
    outputs = list(shard.stub.Generate(pb.Request(text=" one")))
    assert text_of(outputs) == COUNT
    assert outputs[-1].finish == pb.Finish(
        reason=pb.FINISH_REASON_EOS_TOKEN, prompt_tokens=2, generated_tokens=7
    )


@pytest.mark.parametrize("which", ["scripted_shard", "unix_shard"])
def test_grpcurl_needs_only_reflection(request, which):
    def call(*args):
        command = [
            grpcurl(),
            "-plaintext",
            *args[:-1],
            request.getfixturevalue(which).address,
            args[-1],
        ]
        return subprocess.check_output(command, text=True, timeout=60)

    stream = call("-d", '{"text": "Hello"}', "shardline.v1.Shard/Generate")
    outputs = json.loads("[" + stream.replace("}\n{", "},{") + "]")
    assert "".join(output["tokens"][0]["text"] for output in outputs) == "x" * 128
    assert outputs[-1]["finish"]["reason"] == "FINISH_REASON_LENGTH"
    assert json.loads(call("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_describe_and_tokenizer_give_all_that_a_router_needs(shard, scripted_model):
    model = shard.describe().model
    assert (model.id, model.family, model.dtype) == (str(scripted_model), "llama", "float32")
    assert model.eos_token_ids == [1, 2]
    assert model.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert "add_generation_prompt" in model.chat_template
    data = b"".join(chunk.data for chunk in shard.stub.Tokenizer(pb.TokenizerRequest()))
    assert Tokenizer.from_buffer(data).get_vocab_size() == model.vocab_size


def test_a_shard_listens_before_it_has_loaded_and_warmup_waits(scripted_model):
    with Shard(scripted_model) as shard:
        check = health_pb2_grpc.HealthStub(shard.channel).Check
        states = health_pb2.HealthCheckResponse
        assert (
            check(health_pb2.HealthCheckRequest(), wait_for_ready=True).status == states.NOT_SERVING
        )
        assert status_of(lambda: Batch(shard))[0] == grpc.StatusCode.UNAVAILABLE
        assert shard.stub.Warmup(pb.WarmupRequest()).status.phase == pb.PHASE_READY
        assert check(health_pb2.HealthCheckRequest()).status == states.SERVING


def test_warmup_checks_limits_and_disturbs_nobody(shard):
    batch = Batch(shard, pb.Request(text="x", max_new_tokens=100))
    code, message = status_of(lambda: shard.stub.Warmup(pb.WarmupRequest(max_total_tokens=10**6)))
    assert code == grpc.StatusCode.FAILED_PRECONDITION
    assert "max_total_tokens is 1000000, but this shard allows 131072" in message
    assert shard.stub.Warmup(pb.WarmupRequest(max_total_tokens=64)).limits.max_batch_size == 8
    assert text_of(batch.finish()[0]) == "x" * 100


def test_two_callers_share_forward_passes(shard):
    # One caller's prompt fills every step's budget. The other's tokens must come from those steps.
    decoding = Batch(shard, pb.Request(text="x", max_new_tokens=64))
    wait_until(lambda: len(decoding.peek().outputs) == 32)  # as far ahead as it may run
    before = shard.describe().counters.steps
    prompting = Batch(shard, pb.Request(prompt_ids=[77] * 32 * 500, max_new_tokens=1))
    assert text_of(decoding.finish()[0]) == "x" * 64
    assert text_of(prompting.finish()[0]) == "x"
    assert shard.describe().counters.steps - before == 500


def test_callers_cannot_touch_each_others_requests(shard):
    mine, theirs = (
        Batch(shard, pb.Request(id=7, text="x", max_new_tokens=99)),
        Batch(shard, endless(7)),
    )
    assert theirs.filter(drop_ids=[7]).num_unfinished == 0
    assert not theirs.decode().outputs
    theirs.filter(close=True)
    for guess in ("", "0", theirs.id):
        theirs.id = guess
        assert status_of(theirs.decode)[0] == grpc.StatusCode.NOT_FOUND
        assert status_of(lambda: theirs.filter(close=True))[0] == grpc.StatusCode.NOT_FOUND
    assert text_of(mine.finish()[7]) == "x" * 99


def test_retried_calls_lose_and_repeat_nothing(shard):
    request = pb.Request(id=1, text="x", max_new_tokens=200)
    batch, positions = Batch(shard, request), []
    assert not batch.add(request)[0].HasField("error")
    while len(positions) < 200:
        lost, retried = batch.peek(), batch.decode()
        assert retried.outputs[: len(lost.outputs)] == lost.outputs[:]
        positions += [token.position for output in retried.outputs for token in output.tokens]
    assert positions == list(range(200))
    assert retried.num_unfinished == 0


def test_a_stream_of_decodes_answers_and_refuses_as_single_ones_do(shard):
    batch, asked, outputs = Batch(shard, pb.Request(text=" one")), queue.Queue(), []
    replies = shard.stub.DecodeStream(iter(asked.get, None), timeout=30)
    reply = pb.DecodeResponse(num_unfinished=1)
    while reply.num_unfinished:
        asked.put(pb.DecodeRequest(batch_id=batch.id, cursor=reply.cursor))
        outputs += (reply := next(replies)).outputs
    assert text_of(outputs) == COUNT
    asked.put(pb.DecodeRequest(batch_id="no such batch"))
    asked.put(None)
    assert status_of(lambda: next(replies))[0] == grpc.StatusCode.NOT_FOUND


def test_a_request_that_joins_leaves_the_running_one_whole(shard):
    batch = Batch(shard, pb.Request(id=1, text="x", max_new_tokens=300))
    early = list(batch.decode().outputs)
    batch.add(pb.Request(id=2, text=" one"))
    outputs = batch.finish()
    assert text_of(outputs[2]) == COUNT
    assert [output.tokens[0].position for output in early + outputs[1]] == list(range(300))
    finish = outputs[1][-1].finish
    assert (finish.reason, finish.generated_tokens) == (pb.FINISH_REASON_LENGTH, 300)


def test_each_request_is_accepted_busy_or_never_fits(shard):
    too_long = pb.Request(id=99, text="x", max_new_tokens=10**6)
    batch = Batch(shard, too_long, *map(endless, range(9)))
    errors = [(a.error.code, a.error.retryable) for a in batch.admissions]
    accepted = [(pb.ERROR_CODE_UNSPECIFIED, False)] * 8
    assert errors == [(pb.ERROR_CODE_NEVER_FITS, False), *accepted, (pb.ERROR_CODE_BUSY, True)]
    waiting = shard.stub.Generate(pb.Request(text=" one"))
    batch.filter(close=True)
    assert text_of(waiting) == COUNT


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": ""}, "text or prompt_ids"),
        ({"prompt_ids": [1]}, "text or prompt_ids"),
        ({"generated_ids": [10**6]}, "1000000 is outside"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"stop": [""]}, "stop"),
        ({"top_n_tokens": 257}, "top_n_tokens"),
        ({"logprob_source": 9}, "logprob_source"),
        ({"sampling": {"temperature": math.nan}}, "temperature"),
        ({"stop_token_ids": [10**6]}, "1000000 is outside"),
        ({"allowed_token_ids": [10**6]}, "1000000 is outside"),
        ({"banned_ids": [1] * 1025, "banned_lengths": [1025]}, "banned_ids takes at most"),
        ({"banned_ids": [1, 2], "banned_lengths": [1]}, "banned_lengths must"),
        ({"min_new_tokens": 3, "max_new_tokens": 2}, "min_new_tokens"),
        ({"cache_salt": "s" * 1025}, "cache_salt"),
        ({"sampling": {"min_p": 2}}, "min_p"),
        ({"sampling": {"top_k": 0}}, "top_k"),
        ({"sampling": {"top_p": 1.5}}, "top_p"),
        ({"sampling": {"typical_p": 0}}, "typical_p"),
        ({"sampling": {"repetition_penalty": math.inf}}, "repetition_penalty"),
        ({"sampling": {"presence_penalty": 3}}, "presence_penalty"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_its_neighbour_runs(shard, fields, message):
    bad = pb.Request(**{"id": 1, "text": "x"} | fields)
    batch = Batch(shard, bad, pb.Request(id=2, text=" one"))
    assert batch.admissions[0].error.code == pb.ERROR_CODE_INVALID
    assert message in batch.admissions[0].error.message
    assert text_of(batch.finish()[2]) == COUNT
    assert status_of(lambda: list(shard.stub.Generate(bad)))[0] == grpc.StatusCode.INVALID_ARGUMENT


def test_a_huge_text_never_fits(shard):
    huge = pb.Request(text="1" * 4 * 10**6)
    assert status_of(lambda: list(shard.stub.Generate(huge)))[0] == grpc.StatusCode.OUT_OF_RANGE


def test_an_id_in_use_is_refused(shard):
    batch = Batch(shard, endless(1))
    assert "another request with id 1" in batch.add(pb.Request(id=1, text="y"))[0].error.message
    batch.filter(close=True)


def test_non_finite_logits_fail_that_request_alone(shard):
    opening = "y" * 63
    requests = [pb.Request(id=0, text=" one"), pb.Request(id=1, text=opening[1:] + POISON)]
    outputs = Batch(shard, *requests).finish()
    assert [output.error.code for output in outputs[1]] == [pb.ERROR_CODE_NON_FINITE]
    assert text_of(outputs[0]) == COUNT
    assert text_of(shard.stub.Generate(pb.Request(text=opening + " one"))) == COUNT


def test_a_resumed_request_loses_no_waiting_text(shard):
    request = pb.Request(text=" hello", stop=["😀 worst"])
    whole = [output.tokens[0] for output in shard.stub.Generate(request)]
    for count in range(1, len(whole)):
        request.generated_ids[:] = [token.id for token in whole[:count]]
        assert [output.tokens[0] for output in shard.stub.Generate(request)] == whole[count:]


def test_cancelling_generate_frees_the_request(shard):
    stream = shard.stub.Generate(endless())
    next(stream)
    stream.cancel()
    wait_until(lambda: shard.describe().status.num_requests == 0)


def test_a_caller_that_vanishes_is_not_run_for_and_loses_its_batch(unix_shard):
    before = unix_shard.describe().counters.steps
    batch = Batch(unix_shard, endless())
    wait_until(lambda: unix_shard.describe().status.num_requests == 0)
    described = unix_shard.describe()
    assert described.counters.steps - before == described.limits.max_outputs_ahead
    assert status_of(batch.decode)[0] == grpc.StatusCode.NOT_FOUND
