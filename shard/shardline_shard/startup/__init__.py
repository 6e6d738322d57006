"""Assemble a shard, and check it before it serves."""
