"""The shard: one copy of a model behind a gRPC endpoint."""
