"""The settings that a router is started with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterConfig:
    """`None` leaves the choice to the shards."""

    shard: tuple[str, ...]
    hostname: str = "0.0.0.0"
    port: int = 3000
    payload_limit: int = 2_000_000

    shard_tls_ca: str | None = None
    shard_tls_cert: str | None = None
    shard_tls_key: str | None = None
    shard_tls_name: str | None = None

    max_concurrent_requests: int = 128
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 4
    validation_workers: int = 2

    resume_timeout: float = 120
    graceful_termination_timeout: float = 25
