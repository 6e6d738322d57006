"""How a router and a shard notice that the other has gone without a word: within about 20 s."""

# gRPC waits for the answer to a ping by `ping_timeout_ms`, which is a minute unless it is given.
_BOTH = [
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),  # or a quiet connection gets only two
]
ROUTER_OPTIONS = [
    *_BOTH,
    # A shard of version 0.1 hangs up on pings that are under 10 s apart, or that come with no call.
    ("grpc.keepalive_time_ms", 11_000),
]
SHARD_OPTIONS = [
    *_BOTH,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
