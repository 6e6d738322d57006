"""The wire contract between shards and their callers, generated from shard.proto."""
