"""Each command, and which settings it takes."""

from dataclasses import Field, dataclass, fields
from typing import Any

from shardline.settings import SETTINGS, Setting
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig


@dataclass(frozen=True)
class Command:
    help: str
    configs: tuple[type[RouterConfig] | type[ShardConfig], ...]
    chooses: tuple[str, ...] = ()  # settings that the command decides for itself
    rehearses: bool = False  # it takes any command line of `serve`

    @property
    def fields(self) -> dict[str, Field[Any]]:
        own = (field for config in self.configs for field in fields(config))
        return {field.name: field for field in own if field.name not in self.chooses}

    @property
    def settings(self) -> list[Setting]:
        """Those that it reads. One that is not among its fields is only validated."""
        names = self.fields.keys() | (COMMANDS["serve"].fields.keys() if self.rehearses else ())
        return [setting for setting in SETTINGS if setting.name in names]


SHARD_TLS = ("tls_cert", "tls_key", "tls_client_ca")
CALLER_TLS = ("shard_tls_ca", "shard_tls_cert", "shard_tls_key", "shard_tls_name")
HEALTH_SETTINGS = [setting for setting in SETTINGS if setting.name in CALLER_TLS]
NO_CALLERS = ("listen", "batch_lease", "max_requests_per_caller", *SHARD_TLS)

SUPERVISED = ("listen", "shard", "max_requests_per_caller", *SHARD_TLS, *CALLER_TLS)
# Of a server that only its own process calls.
PRIVATE = (
    *SUPERVISED,
    *"hostname port api_key cors_allow_origin compute_type aip_health_route".split(),
    *"aip_predict_route prometheus_port node_rank graceful_termination_timeout".split(),
    *"num_nodes master_addr master_port update_root".split(),
)

COMMANDS = {
    "serve": Command(
        "Start shards and a router on this host, and supervise them",
        (ShardConfig, RouterConfig),
        chooses=SUPERVISED,
    ),
    "batch": Command(
        "Answer a file of requests in OpenAI's batch format", (ShardConfig, RouterConfig), PRIVATE
    ),
    "chat": Command(
        "Talk to a model, or to a server at a URL", (ShardConfig, RouterConfig), PRIVATE
    ),
    "shard": Command("Serve one copy of a model over gRPC", (ShardConfig,), chooses=("replicas",)),
    "check": Command(
        "Say whether a checkpoint will start with these settings, without loading it",
        (ShardConfig,),
        chooses=(
            "listen",
            "batch_lease",
            "node_rank",
            "master_addr",
            "master_port",
            "start_timeout",
            "compile_timeout",
            "step_timeout",
            "graceful_termination_timeout",
            "skip_self_check",
            "cache_dir",
            "max_requests_per_caller",
            "otlp_endpoint",
            "otlp_service_name",
            *SHARD_TLS,
        ),
        rehearses=True,
    ),
    "compile": Command(
        "Fill the compile cache ahead of a deployment", (ShardConfig,), NO_CALLERS, rehearses=True
    ),
    "verify": Command(
        "Run the conformance checks on this host's devices, and print a report",
        (ShardConfig,),
        chooses=(*NO_CALLERS, "skip_self_check"),
        rehearses=True,
    ),
    "router": Command("Serve HTTP in front of shards, which may start later", (RouterConfig,)),
}
