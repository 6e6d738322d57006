"""Check the shard's own output before it reports ready."""
