"""Sequences, KV blocks and the plan of each step: integers only, no tensors."""
