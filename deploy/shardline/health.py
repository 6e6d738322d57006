"""`shardline health`: probe a shard, as a container's probe would."""

import sys

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub

TIMEOUT_S = 5


def probe(address: str, *, live: bool) -> int:
    """0 if the shard is ready or, with `live`, if it answers and has not failed."""
    try:
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = ShardStub(channel).Describe(pb.DescribeRequest(), timeout=TIMEOUT_S)
    except grpc.RpcError as error:
        print(f"No answer from {address}: {error.details()}", file=sys.stderr)
        return 1
    phase = reply.status.phase
    print(f"{pb.Phase.Name(phase).removeprefix('PHASE_').lower()}: {reply.detail}")
    return int(phase == pb.PHASE_FAILED if live else phase != pb.PHASE_READY)
