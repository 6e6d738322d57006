"""The router: HTTP in front, shards behind."""
