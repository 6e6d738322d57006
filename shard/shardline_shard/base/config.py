"""The settings that a shard is started with."""

from dataclasses import dataclass, field, replace

from shardline_shard.base.kinds import KINDS, Capabilities

LIVE_LORA_SLOTS, USUAL_LORA_SLOTS = 8, 16
MOST_LORA_RANK = 1024


@dataclass(frozen=True)
class ShardConfig:
    """`None` leaves the choice to the model or the machine."""

    model_id: str
    revision: str | None = None
    hub_token: str | None = field(default=None, repr=False)
    huggingface_hub_cache: str | None = None
    weights_cache_override: str | None = None
    tokenizer_config_path: str | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False
    rope_scaling: str | None = None
    rope_factor: float = 1.0
    lora_adapters: tuple[str, ...] = ()
    max_loras: int | None = None
    max_lora_rank: int | None = None
    update_root: str | None = None
    keep_folder: str | None = None  # `serve` gives one, for copies that outlive the shard

    device: str = "auto"
    dtype: str | None = None
    quantize: str | None = None  # see `int8`
    kv_cache_dtype: str | None = None  # fp8_e4m3fn or fp8_e5m2
    disable_custom_kernels: bool = False
    use_flash_attention: bool = True
    cuda_graphs: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
    cuda_memory_fraction: float = 1.0
    skip_self_check: bool = False
    cache_dir: str = "~/.cache/shardline"

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    prefix_caching: bool = True
    prefill_chunking: bool = True
    speculate: int = 0

    num_shard: int | None = None
    sharded: bool | None = None
    replicas: int = 1  # the shards that share this host, this one among them
    num_nodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int = 29500

    listen: str = "127.0.0.1:50051"
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    max_requests_per_caller: int | None = None
    start_timeout: float = 3600
    compile_timeout: float = 3600
    step_timeout: float = 300
    batch_lease: float = 60
    graceful_termination_timeout: float = 25

    log_level: str = "info"
    json_output: bool = False
    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-generation-inference.router"

    @property
    def kind(self) -> Capabilities:
        """The command has replaced `auto` by then, wherever there is an accelerator."""
        kind = KINDS["cpu" if self.device == "auto" else self.device]
        return replace(
            kind,
            chunks_prompts=kind.chunks_prompts and self.prefill_chunking,
            reuses_prefixes=kind.reuses_prefixes and self.prefix_caching,
        )

    @property
    def int8(self) -> bool:
        """For the matrices that are not held packed in some other way.

        The other values of `quantize` name how the checkpoint is stored, and change nothing.
        """
        return str(self.quantize).startswith(("int", "eetq", "bitsandbytes"))

    @property
    def num_parts(self) -> int:
        """How many ways the model is split."""
        return self.num_shard or self.num_nodes

    @property
    def num_ranks(self) -> int:
        """The processes that hold those parts."""
        return 1 if self.kind.one_process else self.num_parts

    @property
    def batch_size(self) -> int:
        return self.max_batch_size or self.kind.default_batch_size

    @property
    def num_lora_slots(self) -> int:
        """Adapters that are on the device at a time."""
        wanted = len(self.lora_adapters) + LIVE_LORA_SLOTS * bool(self.update_root)
        return wanted and (self.max_loras or min(wanted, USUAL_LORA_SLOTS))

    @property
    def most_lora_rank(self) -> int:
        """Of an adapter that is loaded after the start."""
        kind = self.kind
        return self.max_lora_rank or (kind.lora_rank if kind.static_shapes else MOST_LORA_RANK)

    def ranks_of(self, node: int) -> range:
        count = self.num_ranks // self.num_nodes
        return range(node * count, (node + 1) * count)

    @property
    def num_host_processes(self) -> int:
        """The ranks, of all replicas, that divide this host's cores and memory."""
        return self.replicas * len(self.ranks_of(self.node_rank))

    @property
    def start_silence_s(self) -> float:
        """Importing large libraries from a cold disk can silence a healthy process for minutes."""
        return self.start_timeout / 10

    @property
    def most_requests(self) -> int:
        """In one Prefill. It fills the shard, and leaves Generate calls room to wait in line."""
        return max(1024, self.batch_size)

    @property
    def requests_per_caller(self) -> int:
        return self.max_requests_per_caller or self.most_requests

    @property
    def has_rope_flags(self) -> bool:
        return self.rope_scaling is not None or self.rope_factor != 1
