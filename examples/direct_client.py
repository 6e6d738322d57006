"""Drive a shard by hand, with Warmup, Prefill, Decode and Filter.

shardline shard --model-id HuggingFaceTB/SmolLM2-135M-Instruct --listen 127.0.0.1:50051
python examples/direct_client.py 127.0.0.1:50051
"""

import sys

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub

PROMPTS = ["The capital of France is", "Once upon a time", "Water boils at"]
UNWANTED = 1


def main(address: str) -> None:
    shard = ShardStub(grpc.insecure_channel(address))

    # Wait for the model, and make sure that it takes requests as long as ours.
    ready = shard.Warmup(pb.WarmupRequest(max_total_tokens=64), wait_for_ready=True, timeout=600)
    print(f"{ready.model.id} on {ready.model.device}")

    # Open a batch. The shard starts on it at once.
    requests = [pb.Request(id=i, text=text, max_new_tokens=12) for i, text in enumerate(PROMPTS)]
    opened = shard.Prefill(pb.PrefillRequest(requests=requests))
    for admission in opened.admissions:
        if admission.HasField("error"):
            sys.exit(f"Request {admission.request_id} was refused: {admission.error.message}")

    # Change our mind about one request. The others are not disturbed.
    left = shard.Filter(pb.FilterRequest(batch_id=opened.batch_id, drop_ids=[UNWANTED]))

    # Collect. Passing the cursor back confirms the outputs that we have.
    texts, cursor, num_unfinished = list(PROMPTS), 0, left.num_unfinished
    while num_unfinished:
        reply = shard.Decode(pb.DecodeRequest(batch_id=opened.batch_id, cursor=cursor))
        cursor, num_unfinished = reply.cursor, reply.num_unfinished
        for output in reply.outputs:
            texts[output.request_id] += "".join(token.text for token in output.tokens)
            if output.HasField("error"):
                sys.exit(f"Request {output.request_id} failed: {output.error.message}")
            if output.HasField("finish"):
                print(f"{output.request_id}: {texts[output.request_id]!r}")

    shard.Filter(pb.FilterRequest(batch_id=opened.batch_id, close=True))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051")
