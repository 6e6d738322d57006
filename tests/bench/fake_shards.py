"""Many shards in one process that speak the real protocol and compute nothing."""

import argparse
import asyncio
import secrets
from contextlib import suppress

import grpc
import uvloop

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from tests.support import tokenizers

MAX_TOKENS = 4096
BATCH_SIZE = 1024
MODEL = pb.Model(
    id="fake",
    fingerprint="fake",
    device="none",
    vocab_size=MAX_TOKENS,
    chat_template=tokenizers.TEMPLATE,
    special_tokens={"bos_token": "<s>"},
    self_check=pb.SELF_CHECK_SKIPPED,
)
LIMITS = pb.Limits(
    max_input_tokens=MAX_TOKENS - 1,
    max_total_tokens=MAX_TOKENS,
    max_batch_total_tokens=BATCH_SIZE * MAX_TOKENS,
    max_batch_size=BATCH_SIZE,
    block_size=16,
    lease_s=60,
)
TOKENS = [
    pb.Token(id=n, position=n, text=f" {n}", piece=f" {n}", logprob=-1 / (n + 3))
    for n in range(MAX_TOKENS)
]


class Gate:
    """Holds output back until a whole crowd has arrived, so that all of it streams at once."""

    def __init__(self, size):
        self.is_open = asyncio.Event()
        self._size, self._count = size, 0

    def count(self, change):
        self._count += change
        if self._count == self._size:
            self.is_open.set()
        elif self._count == 0:
            self.is_open.clear()


def outputs(request):
    *tokens, last = TOKENS[: request.max_new_tokens]
    for token in tokens:
        yield pb.Output(request_id=request.id, tokens=[token])
    finish = pb.Finish(
        reason=pb.FINISH_REASON_LENGTH,
        prompt_tokens=len(request.prompt_ids),
        generated_tokens=request.max_new_tokens,
    )
    yield pb.Output(request_id=request.id, tokens=[last], finish=finish)


class FakeShard(ShardServicer):
    """Holds one batch. Each Decode gives each request one token, as one step of a model does."""

    def __init__(self, gate, tokenizer):
        self._gate, self._tokenizer = gate, tokenizer
        self._boot_id = secrets.token_hex(8)
        self._running = {}

    async def Describe(self, request, context):
        return pb.DescribeResponse(status=self._status(), model=MODEL, limits=LIMITS)

    async def Warmup(self, request, context):
        return pb.WarmupResponse(status=self._status(), model=MODEL, limits=LIMITS)

    async def Tokenizer(self, request, context):
        yield pb.TokenizerChunk(data=self._tokenizer)

    async def Prefill(self, request, context):
        self._running |= {each.id: outputs(each) for each in request.requests}
        self._gate.count(len(request.requests))
        admissions = [pb.Admission(request_id=each.id) for each in request.requests]
        return pb.PrefillResponse(batch_id="0" * 32, admissions=admissions, status=self._status())

    async def Decode(self, request, context):
        if self._running and not self._gate.is_open.is_set():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._gate.is_open.wait(), 1)
        step = [next(each) for each in self._running.values() if self._gate.is_open.is_set()]
        self._drop([output.request_id for output in step if output.HasField("finish")])
        return pb.DecodeResponse(
            outputs=step,
            cursor=request.cursor + len(step),
            num_unfinished=len(self._running),
            status=self._status(),
        )

    async def DecodeStream(self, requests, context):
        async for request in requests:
            yield await self.Decode(request, context)

    async def Filter(self, request, context):
        self._drop(self._running.keys() & set(request.drop_ids))
        return pb.FilterResponse(num_unfinished=len(self._running), status=self._status())

    def _drop(self, request_ids):
        for request_id in request_ids:
            del self._running[request_id]
            self._gate.count(-1)

    def _status(self):
        free = BATCH_SIZE - len(self._running)
        return pb.Status(
            boot_id=self._boot_id,
            phase=pb.PHASE_READY,
            num_requests=len(self._running),
            free_requests=free,
            free_tokens=free * MAX_TOKENS,
        )


async def serve(num_shards, num_streams):
    gate, tokenizer = Gate(num_streams), tokenizers.byte_level().to_str().encode()
    servers, addresses = [grpc.aio.server() for _ in range(num_shards)], []
    for server in servers:
        add_ShardServicer_to_server(FakeShard(gate, tokenizer), server)
        addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
    print(f"Listening on {' '.join(addresses)}.", flush=True)
    await servers[0].wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("num_shards", type=int)
    parser.add_argument("num_streams", type=int)
    uvloop.run(serve(**vars(parser.parse_args())))
