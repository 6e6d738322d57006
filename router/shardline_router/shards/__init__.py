"""One connection and one loop for each shard."""
