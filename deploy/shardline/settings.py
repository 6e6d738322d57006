"""Every setting, declared once: its flag, its variables and how it is read.

A setting goes to each process whose config class has a field of its name, and that field holds its
default.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardline import values
from shardline_shard.base.kinds import KINDS


@dataclass(frozen=True)
class Setting:
    name: str
    parse: Callable[[str], object]
    help: str
    variables: tuple[str, ...] = ()  # the first that is set wins; by default, the name in capitals
    other_flags: tuple[str, ...] = ()
    list_flags: tuple[str, ...] = ()  # vLLM's, which take several values with spaces between them
    has_flag: bool = True  # a secret has none, since other users can read a command line
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable_names(self) -> tuple[str, ...]:
        return self.variables or (self.name.upper(),)


GROUPS = {
    "The model": (
        Setting(
            "model_id",
            values.text,
            "A Hub id or a folder",
            ("HF_MODEL_ID", "MODEL_ID"),
            ("--model",),
        ),
        Setting(
            "revision", values.text, "A branch, tag or commit", ("HF_MODEL_REVISION", "REVISION")
        ),
        Setting(
            "hub_token",
            values.text,
            "The token for a private or gated model",
            ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_TOKEN"),
            has_flag=False,
        ),
        Setting(
            "huggingface_hub_cache", values.folder, "Where downloads are kept; by default the Hub's"
        ),
        Setting("weights_cache_override", values.folder, "A folder that already holds the weights"),
        Setting(
            "tokenizer_config_path",
            values.text,
            "A tokenizer_config.json whose chat template replaces the model's",
        ),
        Setting(
            "chat_template",
            values.text,
            "A Jinja template, or its file, in place of the model's",
            ("SHARDLINE_CHAT_TEMPLATE",),
        ),
        Setting(
            "device",
            values.one_of("auto", *KINDS),
            "What computes the model",
            ("SHARDLINE_DEVICE",),
        ),
        Setting(
            "dtype",
            values.dtype,
            "How weights and KV are stored; by default as the checkpoint is",
        ),
        Setting(
            "quantize",
            values.one_of(
                *"int8 eetq bitsandbytes int4 bitsandbytes-nf4 bitsandbytes-fp4".split(),
                *"awq gptq marlin fp8 compressed-tensors".split(),
            ),
            "Three round the weights to 8 bits, the next three to 4, and the rest name a format",
            ("HF_MODEL_QUANTIZE", "QUANTIZE"),
        ),
        Setting(
            "kv_cache_dtype",
            values.kv_cache_dtype,
            "Hold KV in 8 bits, on a GPU or a TPU: fp8_e4m3fn or fp8_e5m2",
        ),
        Setting(
            "rope_scaling", values.one_of("linear", "dynamic"), "Replace the model's rope scaling"
        ),
        Setting(
            "rope_factor", values.number(least=1), "How far it stretches the context; alone, linear"
        ),
        Setting(
            "trust_remote_code",
            values.boolean,
            "Let a checkpoint run Python code of its own",
            ("HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"),
        ),
        Setting(
            "skip_self_check",
            values.boolean,
            "Report ready without comparing the output with transformers'",
            ("SHARDLINE_SKIP_SELF_CHECK",),
        ),
        Setting(
            "cache_dir",
            values.folder,
            "Where compiled graphs and the self-check's scores are kept",
            ("SHARDLINE_CACHE_DIR",),
        ),
        Setting("disable_custom_kernels", values.boolean, "Run plain torch, not the C kernels"),
        Setting(
            "use_flash_attention", values.boolean, "Use the Triton kernel for attention on a GPU"
        ),
        Setting(
            "cuda_graphs",
            values.count(0, 1024),
            "Batch sizes whose decode step is captured as a CUDA graph; 0 for none",
            repeats=True,
        ),
        Setting(
            "cuda_memory_fraction",
            values.fraction,
            "How much of each GPU's memory to use",
            other_flags=("--gpu-memory-utilization",),
        ),
        Setting(
            "lora_adapters",
            values.text,
            "Adapters that a request may choose: id, id@revision or name=path",
            list_flags=("--lora-modules",),
            repeats=True,
        ),
        Setting(
            "update_root",
            values.absolute_folder,
            "Let callers load adapters and weights from this folder, with no restart",
            ("SHARDLINE_UPDATE_ROOT",),
        ),
        Setting(
            "max_loras",
            values.count(1, 256),
            "Adapters that are on the device at a time; by default up to 16",
            ("SHARDLINE_MAX_LORAS",),
        ),
        Setting(
            "max_lora_rank",
            values.count(1, 1024),
            "The highest rank of an adapter; with static shapes, by default 16 for a live one",
            ("SHARDLINE_MAX_LORA_RANK",),
        ),
    ),
    "Lengths and memory": (
        Setting(
            "max_input_tokens",
            values.count(),
            "The longest prompt; by default one less than the total",
            other_flags=("--max-input-length",),
        ),
        Setting(
            "max_total_tokens",
            values.count(least=2),
            "The longest prompt plus output; by default the model's context, or what memory allows",
            other_flags=("--max-model-len",),
        ),
        Setting(
            "max_batch_prefill_tokens", values.count(), "Prompt tokens in one step; by default 256"
        ),
        Setting(
            "max_batch_total_tokens",
            values.count(least=2),
            "A cap on the KV cache, in tokens; it takes at most half of the free memory",
        ),
        Setting(
            "max_batch_size",
            values.count(),
            "Requests that a shard holds at once",
            other_flags=("--max-num-seqs",),
        ),
        Setting(
            "max_requests_per_caller",
            values.count(),
            "Requests that one caller may have on a shard; by default enough to fill it",
            ("SHARDLINE_MAX_REQUESTS_PER_CALLER",),
        ),
        Setting("prefix_caching", values.boolean, "Reuse the KV of prompts that begin alike"),
        Setting("prefill_chunking", values.boolean, "Spread a long prompt over several steps"),
        Setting(
            "speculate", values.count(0, 32), "The most tokens to draft in a step, from n-grams"
        ),
    ),
    "HTTP": (
        Setting("hostname", values.hostname, "The address to listen on", other_flags=("--host",)),
        Setting(
            "served_model_name",
            values.text,
            "The model's names on /v1; by default its id",
            ("SHARDLINE_SERVED_MODEL_NAME",),
            list_flags=("--served-model-name",),
            repeats=True,
        ),
        Setting(
            "port", values.count(0, 65535), "The HTTP port; 0 picks a free one", other_flags=("-p",)
        ),
        Setting("payload_limit", values.count(), "The largest body, in bytes"),
        Setting(
            "max_concurrent_requests",
            values.count(),
            "Queued plus running, past which a request gets 429; by default up to 2048",
        ),
        Setting("api_key", values.text, "Callers must send it as a Bearer token, or as x-api-key"),
        Setting(
            "cors_allow_origin", values.text, "An origin that browsers may call from", repeats=True
        ),
        Setting("compute_type", values.text, "The value of the x-compute-type header"),
        Setting("aip_health_route", values.route, "Where Vertex AI asks for health"),
        Setting("aip_predict_route", values.route, "Where Vertex AI posts"),
        Setting("disable_grammar_support", values.boolean, "Refuse grammars and tools"),
        Setting("sampling_defaults", values.boolean, "On /v1, default to generation_config.json"),
        Setting(
            "logprobs_mode",
            values.one_of("raw_logprobs", "processed_logprobs"),
            "On /v1, report the model's logprobs, or those that the sampler drew from",
            ("SHARDLINE_LOGPROBS_MODE",),
        ),
        Setting("max_best_of", values.count(), "The most for best_of"),
        Setting("max_stop_sequences", values.count(0, 64), "Stop strings in one request"),
        Setting(
            "max_top_n_tokens", values.count(0, 256), "The most for top_n_tokens and top_logprobs"
        ),
        Setting("max_client_batch_size", values.count(), "Prompts in one call to /v1/completions"),
        Setting("validation_workers", values.count(), "Threads that tokenise"),
    ),
    "Devices and hosts": (
        Setting(
            "num_shard",
            values.count(1, 1024),
            "Ranks that split one copy of the model",
            other_flags=("--tensor-parallel-size", "-tp"),
        ),
        Setting(
            "sharded", values.boolean, "Whether the model is split; it must agree with the ranks"
        ),
        Setting(
            "replicas",
            values.count(1, 1024),
            "Shards, each a whole copy of the model on its own cores",
            ("SHARDLINE_REPLICAS",),
        ),
        Setting(
            "num_nodes",
            values.count(1, 1024),
            "Hosts that one shard spans",
            ("SHARDLINE_NUM_NODES",),
        ),
        Setting(
            "node_rank", values.count(0, 1023), "Which of them this is", ("SHARDLINE_NODE_RANK",)
        ),
        Setting("master_addr", values.text, "The name or address of node 0"),
        Setting("master_port", values.count(1, 65535), "Where node 0 waits for the others"),
    ),
    "TLS": (
        Setting(
            "tls_cert",
            values.text,
            "The shard's certificate chain, a PEM file; turns TLS on",
            ("SHARDLINE_TLS_CERT",),
        ),
        Setting("tls_key", values.text, "Its private key, a PEM file", ("SHARDLINE_TLS_KEY",)),
        Setting(
            "tls_client_ca",
            values.text,
            "Admit only callers with a certificate that these CAs have signed",
            ("SHARDLINE_TLS_CLIENT_CA",),
        ),
        Setting(
            "shard_tls_ca",
            values.text,
            "The CAs that sign the shards' certificates; turns TLS on",
            ("SHARDLINE_SHARD_TLS_CA",),
        ),
        Setting(
            "shard_tls_cert",
            values.text,
            "The certificate chain to show to shards, a PEM file",
            ("SHARDLINE_SHARD_TLS_CERT",),
        ),
        Setting(
            "shard_tls_key",
            values.text,
            "Its private key, a PEM file",
            ("SHARDLINE_SHARD_TLS_KEY",),
        ),
        Setting(
            "shard_tls_name",
            values.text,
            "The name to expect in a shard's certificate; by default the host that was given",
            ("SHARDLINE_SHARD_TLS_NAME",),
        ),
    ),
    "Logs, metrics and traces": (
        Setting("log_level", values.log_filter, "debug, info, warn or error; or module=level, ..."),
        Setting("json_output", values.boolean, "Write each line of the log as JSON"),
        Setting("prometheus_port", values.count(0, 65535), "A second port, for /metrics alone"),
        Setting("otlp_endpoint", values.collector, "The gRPC port of a collector; turns traces on"),
        Setting("otlp_service_name", values.text, "The service.name of the traces"),
    ),
    "Processes": (
        Setting(
            "listen", values.address, "The shard's host:port or unix:///path", ("SHARDLINE_LISTEN",)
        ),
        Setting(
            "shard",
            values.address,
            "A shard's host:port or unix:///path, or a DNS name for many; repeat the flag, or put "
            "commas in the variable",
            ("SHARDLINE_SHARD",),
            repeats=True,
        ),
        Setting(
            "batch_lease",
            values.number(least=1),
            "Seconds for which a shard keeps the requests of a silent caller",
            ("SHARDLINE_BATCH_LEASE",),
        ),
        Setting(
            "start_timeout",
            values.number(least=1),
            "Seconds after which a phase of start-up that has not ended fails its shard",
            ("SHARDLINE_START_TIMEOUT",),
        ),
        Setting(
            "compile_timeout",
            values.number(least=1),
            "Seconds after which a graph that is still compiling fails its shard",
            ("SHARDLINE_COMPILE_TIMEOUT",),
        ),
        Setting(
            "step_timeout",
            values.number(least=0.1),
            "Seconds after which a step that is still running fails its shard",
            ("SHARDLINE_STEP_TIMEOUT",),
        ),
        Setting(
            "resume_timeout",
            values.number(),
            "Seconds for which admitted requests wait while no shard is ready",
            ("SHARDLINE_RESUME_TIMEOUT",),
        ),
        Setting(
            "graceful_termination_timeout",
            values.number(),
            "Seconds that running requests have to finish after SIGTERM",
            other_flags=("-g",),
        ),
    ),
}
SETTINGS = tuple(setting for group in GROUPS.values() for setting in group)
MOST_NEEDED = (
    "model_id hostname port max_total_tokens dtype quantize num_shard lora_adapters api_key device"
).split()


@dataclass(frozen=True)
class Alias:
    """Another variable for a setting, as a platform or an older TGI names it."""

    variable: str
    name: str
    parse: Callable[[str], object] | None = None  # if not the setting's; None asks for nothing
    # Given the value so far and this one's, the one that holds, or None for a contradiction.
    merge: Callable[[Any, Any], object] = lambda own, alias: own if own == alias else None
    meets_flag: bool = False  # otherwise the flag beats it


ALIASES = (
    Alias("MAX_INPUT_LENGTH", "max_input_tokens"),
    Alias("TGI_WIGGLE_ROOM", "cuda_memory_fraction", merge=operator.mul, meets_flag=True),
    # SageMaker
    Alias("SM_NUM_GPUS", "num_shard", values.gpu_count, merge=lambda own, gpus: gpus),
    # Neuron, where TGI's one shard drives all the cores
    Alias(
        "HF_NUM_CORES",
        "num_shard",
        merge=lambda own, cores: cores if own in (1, cores) else None,
        meets_flag=True,
    ),
    Alias("HF_BATCH_SIZE", "max_batch_size"),
    Alias("HF_SEQUENCE_LENGTH", "max_total_tokens"),
    Alias("HF_AUTO_CAST_TYPE", "dtype", values.cast_type),
    # TPU
    Alias("QUANTIZATION", "quantize", values.tpu_quantization),
    Alias("JSON_OUTPUT_DISABLE", "json_output", lambda text: False),
    # Vertex AI
    Alias("AIP_HTTP_PORT", "port", merge=lambda own, port: port, meets_flag=True),
)

# Settings that only some devices have a use for. Any other says so with one line in the log.
ONLY_ON = {
    "cuda_graphs": ("cuda",),
    "cuda_memory_fraction": ("cuda", "xpu"),
    "use_flash_attention": ("cuda", "xpu"),
    "disable_custom_kernels": ("cpu", "cuda", "xpu"),
}

# TGI's variables that have no flag and nothing to do here, and why. Each gets one line in the log.
IDLE_VARIABLES = {
    "ATTENTION": "each device has one attention kernel",
    "LOG_COLORIZE": "the log has no colours",
    "MAX_IMAGE_FETCH_SIZE": "requests with images are refused",
    "RANK": "a shard numbers its own ranks",
    "WORLD_SIZE": "--num-shard counts the ranks",
    "CUSTOM_CACHE_REPO": "compiled graphs are kept under --cache-dir",
    "JETSTREAM_PT_DISABLE": "there is one engine for TPUs",
    "SKIP_WARMUP": "a shard compiles before it reports ready, so that no request waits for that",
    "AIP_STORAGE_URI": "the model comes from --model-id",
}

# The same for TGI's flags, and their variables, in a command that has no setting of that name.
IDLE_FLAGS = {
    "--usage-stats": "none are ever sent",
    "--watermark-gamma": "requests for a watermark are refused",
    "--watermark-delta": "requests for a watermark are refused",
    "--ngrok-authtoken": "no tunnel is opened",
    "--ngrok-edge": "no tunnel is opened",
    "--ngrok": "no tunnel is opened",
    "--enable-prefill-logprobs": "prompt logprobs are always available",
    "--max-waiting-tokens": "prompts share steps with running requests",
    "--waiting-served-ratio": "prompts share steps with running requests",
    "--shard-uds-path": "only `shard` reads it, and `serve` picks private sockets",
}

# TGI's settings that would change the output, or who may call, and that we lack. Passing over one
# in an inherited environment would be a silent fault. Each maps to the values that ask for nothing,
# and is also read as a flag.
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "NGROK": ("false", "0"),
}

# vLLM's flags that we lack, and what to do about each.
_LEARNED = "leave it out: the format is learned from the chat template, and the log names it"
HINTS = {
    "--enable-auto-tool-choice": "leave it out: tools always work",
    "--tool-call-parser": _LEARNED,
    "--reasoning-parser": _LEARNED,
    "--enable-prefix-caching": "leave it out: the prefix cache is on",
    "--no-enable-prefix-caching": "use --prefix-caching=false",
    "--enable-chunked-prefill": "leave it out: prompts are chunked",
    "--enable-lora": "leave it out: --lora-modules or --update-root is enough",
    "--max-cpu-loras": "leave it out: all adapters wait in the host's memory",
    "--weight-transfer-config": "NCCL transfer is not supported: use --update-root",
    "--max-num-batched-tokens": "use --max-batch-prefill-tokens, which counts only prompts' tokens",
    "--data-parallel-size": "use --replicas",
    "--pipeline-parallel-size": "use --num-shard, and --num-nodes for several hosts",
    "--quantization": "leave it out for a quantised checkpoint, or use --quantize to round one",
    "--enforce-eager": "use --cuda-graphs 0",
    "--speculative-config": "use --speculate N, which drafts from n-grams",
    "--generation-config": "use --sampling-defaults=false to pass over generation_config.json",
    "--download-dir": "use --huggingface-hub-cache",
    "--tokenizer": "save the tokenizer into the model's folder",
    "--max-logprobs": "use --max-top-n-tokens",
    "--allowed-origins": "use --cors-allow-origin",
    "--swap-space": "leave it out: a preempted request is computed again",
    "--disable-log-requests": "use --log-level info,shardline_router.api.observing=warn",
    "--seed": "give a `seed` in each request",
}
