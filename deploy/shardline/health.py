"""`shardline health`: probe a shard, as a container's probe would."""

import sys

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_router.config import RouterConfig
from shardline_router.shards.channel import explain, open_channel, read_credentials

TIMEOUT_S = 5


async def probe(config: RouterConfig, *, live: bool) -> int:
    """0 if the shard is ready or, with `live`, if it answers and has not failed."""
    (address,) = config.shard
    try:
        async with open_channel(
            address, read_credentials(config), config.shard_tls_name
        ) as channel:
            reply = await ShardStub(channel).Describe(pb.DescribeRequest(), timeout=TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        print(f"No answer from {address}: {explain(error, config)}", file=sys.stderr)
        return 1
    phase = reply.status.phase
    print(f"{pb.Phase.Name(phase).removeprefix('PHASE_').lower()}: {reply.detail}")
    return int(phase == pb.PHASE_FAILED if live else phase != pb.PHASE_READY)
