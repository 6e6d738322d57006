"""The settings that a shard is started with."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ShardConfig:
    """`None` leaves the choice to the model or the machine."""

    model_id: str
    revision: str | None = None
    hub_token: str | None = field(default=None, repr=False)
    huggingface_hub_cache: str | None = None

    device: str = "auto"
    dtype: str | None = None
    disable_custom_kernels: bool = False

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int = 256
    prefix_caching: bool = True
    prefill_chunking: bool = True

    listen: str = "127.0.0.1:50051"
    batch_lease: float = 60
    graceful_termination_timeout: float = 25
