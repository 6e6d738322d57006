"""The settings that a router is started with."""

from dataclasses import dataclass, field

USUAL_PLACES, BURST_PLACES = 128, 2048


@dataclass(frozen=True)
class RouterConfig:
    """`None` leaves the choice to the shards."""

    shard: tuple[str, ...]
    hostname: str = "0.0.0.0"  # or unix:///path, for a private server
    port: int = 3000
    served_model_name: tuple[str, ...] = ()
    payload_limit: int = 2_000_000
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: tuple[str, ...] = ()  # none means any
    compute_type: str | None = None
    aip_health_route: str | None = None
    aip_predict_route: str | None = None

    shard_tls_ca: str | None = None
    shard_tls_cert: str | None = None
    shard_tls_key: str | None = None
    shard_tls_name: str | None = None

    max_concurrent_requests: int | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_best_of: int = 2
    max_stop_sequences: int = 64
    max_top_n_tokens: int = 20
    max_client_batch_size: int = 32
    validation_workers: int = 2
    disable_grammar_support: bool = False
    sampling_defaults: bool = True
    logprobs_mode: str = "raw_logprobs"
    update_root: str | None = None
    owns_shards: bool = False  # `serve` starts them, so none is ever meant to differ

    log_level: str = "info"
    json_output: bool = False
    prometheus_port: int | None = None
    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-generation-inference.router"

    resume_timeout: float = 120
    graceful_termination_timeout: float = 25

    @property
    def sure_places(self) -> int:
        """For queued and running requests of any size. One call can take no more."""
        return self.max_concurrent_requests or USUAL_PLACES

    @property
    def most_places(self) -> int:
        return self.max_concurrent_requests or BURST_PLACES
