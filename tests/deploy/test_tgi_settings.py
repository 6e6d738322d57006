"""Every flag and variable that TGI and its images read, their traps, and real deployments."""

import logging
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version

import pytest

from shardline import launcher
from shardline.arguments import UsageError, log_settings, make_config, parse
from shardline.report import log_effective
from shardline.supervisor import EXIT_GRACE_S
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig

# A flag, its text (None for a switch), and what the config's field of that name then holds.
WORKING = [
    ("--model-id", "team/model", "team/model"),
    ("--revision", "v2", "v2"),
    ("--trust-remote-code", None, True),
    ("--dtype", "bfloat16", "bfloat16"),
    ("--sharded", "false", False),
    ("--sharded", "true", True),
    ("--num-shard", "4", 4),
    ("--max-concurrent-requests", "7", 7),
    ("--max-best-of", "7", 7),
    ("--max-stop-sequences", "7", 7),
    ("--max-top-n-tokens", "7", 7),
    ("--max-client-batch-size", "7", 7),
    ("--max-input-tokens", "7", 7),
    ("--max-input-length", "7", 7),
    ("--max-total-tokens", "7", 7),
    ("--max-batch-prefill-tokens", "7", 7),
    ("--max-batch-total-tokens", "7", 7),
    ("--max-batch-size", "7", 7),
    ("--validation-workers", "7", 7),
    ("--hostname", "::1", "::1"),
    ("--port", "80", 80),
    ("--prometheus-port", "9000", 9000),
    ("--payload-limit", "7", 7),
    ("--api-key", "key", "key"),
    ("--cors-allow-origin", "https://a.example", ("https://a.example",)),
    ("--master-addr", "localhost", "localhost"),
    ("--master-port", "7", 7),
    ("--huggingface-hub-cache", "/data", "/data"),
    ("--weights-cache-override", "/data", "/data"),
    ("--tokenizer-config-path", "/data/t.json", "/data/t.json"),
    ("--disable-grammar-support", None, True),
    ("--json-output", None, True),
    ("--speculate", "2", 2),
    ("--graceful-termination-timeout", "90", 90),
    ("--quantize", "eetq", "eetq"),
    ("--cuda-graphs", "1,2", (1, 2)),
    ("--cuda-memory-fraction", "0.5", 0.5),
    ("--disable-custom-kernels", None, True),
    ("--rope-scaling", "dynamic", "dynamic"),
    ("--rope-factor", "2.0", 2),
    ("--lora-adapters", "a/b,c/d@v2", ("a/b", "c/d@v2")),
    ("--otlp-endpoint", "collector:4317", "http://collector:4317"),
    ("--otlp-endpoint", "https://collector/", "https://collector:443"),
    ("--otlp-service-name", "mine", "mine"),
]
IDLE = [
    ("--waiting-served-ratio", "1.2"),
    ("--max-waiting-tokens", "20"),
    ("--shard-uds-path", "/tmp/text-generation-server"),
    ("--enable-prefill-logprobs", None),
    ("--watermark-gamma", "0.5"),
    ("--watermark-delta", "2"),
    ("--usage-stats", "off"),
    ("--ngrok-authtoken", "token"),
    ("--ngrok-edge", "edge"),
]
REFUSED = [
    ("--ngrok", None),
    ("--kv-cache-dtype", "int4"),
    ("--quantize", "exl2"),
]
SECRETS = "HF_API_TOKEN HF_TOKEN HUGGING_FACE_HUB_TOKEN HUGGINGFACE_TOKEN".split()


def configs(line=""):
    """For `NAME=value ... --flag ...`, both configs' fields that are not at their default."""
    words = shlex.split(line)
    variables = dict(word.split("=", 1) for word in words if word[0].isupper() and "=" in word)
    flags = [word for word in words if word.partition("=")[0] not in variables]
    stated = parse(["serve", *flags], {"MODEL_ID": "m"} | variables)[1] | {"shard": ()}
    defaults = asdict(ShardConfig("m")) | asdict(RouterConfig(()))
    found = asdict(make_config(ShardConfig, stated)) | asdict(make_config(RouterConfig, stated))
    return {name: value for name, value in found.items() if value != defaults[name]}


def spellings(flag, text):
    """Each way to give it, with the name that messages must use."""
    variable = flag[2:].upper().replace("-", "_")
    ways = [flag] if text is None else [f"{flag} {text}", f"{flag}={text}"]
    return [(way, flag) for way in ways] + [(f"{variable}={text or 'true'}", variable)]


@pytest.fixture
def lines(caplog):
    """Gives the lines that have been logged since it was last called."""
    caplog.set_level(logging.INFO, "shardline")

    def take():
        messages = caplog.messages
        caplog.clear()
        return messages

    return take


@pytest.mark.parametrize(("flag", "text", "value"), WORKING)
def test_a_flag_and_its_variable_reach_the_process(flag, text, value):
    field = flag[2:].replace("-", "_").replace("input_length", "input_tokens")
    for line, _ in spellings(flag, text):
        assert configs(line) == {field: value}


@pytest.mark.parametrize(("flag", "text"), IDLE)
def test_a_flag_that_has_nothing_to_do_gets_one_line(lines, flag, text):
    for line, name in spellings(flag, text):
        assert configs(line) == {}
        note, _ = lines()
        assert note.startswith(f"{name} has nothing to do: ")


@pytest.mark.parametrize(("flag", "text"), REFUSED)
def test_what_we_lack_is_refused_by_name(flag, text):
    for line, name in spellings(flag, text):
        with pytest.raises(UsageError, match=f"^{name} is "):
            configs(line)


@pytest.mark.parametrize(
    "line",
    "LOG_COLORIZE=1 ATTENTION=paged MAX_IMAGE_FETCH_SIZE=1 RANK=0 WORLD_SIZE=1 SKIP_WARMUP=1 "
    "CUSTOM_CACHE_REPO=a/b JETSTREAM_PT_DISABLE=1 AIP_STORAGE_URI=gs://a/b NGROK=false".split(),
)
def test_a_variable_that_has_nothing_to_do_gets_one_line(lines, line):
    assert configs(line) == {}
    note, _ = lines()
    assert note.startswith(f"{line.split('=')[0]} has nothing to do: ")


@pytest.mark.parametrize(
    ("line", "idle_on"),
    [
        ("--cuda-graphs 0", {"cpu", "xpu", "tpu", "neuron"}),
        ("--cuda-memory-fraction 0.5", {"cpu", "tpu", "neuron"}),
        ("USE_FLASH_ATTENTION=False", {"cpu", "tpu", "neuron"}),
        ("--disable-custom-kernels", {"tpu", "neuron"}),
        ("--dtype float16 --quantize eetq", set()),
    ],
)
def test_a_gpus_flag_gets_one_line_on_a_device_that_has_no_use_for_it(lines, line, idle_on):
    for device in ("cpu", "cuda", "xpu", "tpu", "neuron"):
        log_effective(ShardConfig("m", **configs(f"{line} --device {device}")))
        assert sum("nothing to do" in each for each in lines()) == (device in idle_on)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *((f"{name}=t", {"hub_token": "t"}) for name in SECRETS),
        *((" ".join(f"{n}={n}" for n in SECRETS[i:]), {"hub_token": SECRETS[i]}) for i in range(3)),
        (
            "LOG_LEVEL=info,text_generation_router=debug",
            {"log_level": "info,text_generation_router=debug"},
        ),
        ("COMPUTE_TYPE=4-a100", {"compute_type": "4-a100"}),
        (
            "PREFIX_CACHING=0 PREFILL_CHUNKING=false",
            {"prefix_caching": False, "prefill_chunking": False},
        ),
        ("TGI_WIGGLE_ROOM=0.8", {"cuda_memory_fraction": 0.8}),
        ("TGI_WIGGLE_ROOM=0.5 --cuda-memory-fraction 0.5", {"cuda_memory_fraction": 0.25}),
        ("-p 1 -g 2", {"port": 1, "graceful_termination_timeout": 2}),
        ("--cors-allow-origin a --cors-allow-origin b", {"cors_allow_origin": ("a", "b")}),
        # SageMaker
        ("HF_MODEL_ID=a MODEL_ID=b", {"model_id": "a"}),
        ("HF_MODEL_ID= MODEL_ID=b", {"model_id": "b"}),
        ("HF_MODEL_ID=a --model-id b", {"model_id": "b"}),
        ("HF_MODEL_REVISION=a REVISION=b", {"revision": "a"}),
        ("HF_MODEL_TRUST_REMOTE_CODE=true TRUST_REMOTE_CODE=false", {"trust_remote_code": True}),
        ("HF_MODEL_QUANTIZE=eetq QUANTIZE=bitsandbytes", {"quantize": "eetq"}),
        ("SM_NUM_GPUS=4 NUM_SHARD=2", {"num_shard": 4}),
        ("SM_NUM_GPUS=4 --num-shard 2", {"num_shard": 2}),
        ("SM_NUM_GPUS=0", {}),
        # Neuron
        ("HF_NUM_CORES=8 NUM_SHARD=1 SHARDED=false", {"num_shard": 8}),
        ("HF_NUM_CORES=8 SM_NUM_GPUS=1", {"num_shard": 8}),
        ("HF_NUM_CORES=8 --num-shard 1", {"num_shard": 8}),
        ("HF_BATCH_SIZE=4 HF_SEQUENCE_LENGTH=9", {"max_batch_size": 4, "max_total_tokens": 9}),
        ("HF_BATCH_SIZE=4 --max-batch-size 2", {"max_batch_size": 2}),
        ("HF_AUTO_CAST_TYPE=fp32", {"dtype": "float32"}),
        ("HF_AUTO_CAST_TYPE=float16", {"dtype": "float16"}),
        ("HF_AUTO_CAST_TYPE=bf16 DTYPE=bfloat16", {"dtype": "bfloat16"}),
        # TPU
        ("QUANTIZATION=jetstream_int8", {"quantize": "int8"}),
        ("QUANTIZATION=1", {"quantize": "int8"}),
        ("QUANTIZATION=0", {}),
        ("JSON_OUTPUT_DISABLE=1", {}),
        # Vertex AI
        ("AIP_HTTP_PORT=7080 PORT=8080 --port 80", {"port": 7080}),
        (
            "AIP_HEALTH_ROUTE=/v1/m AIP_PREDICT_ROUTE=/v1/m:predict",
            {"aip_health_route": "/v1/m", "aip_predict_route": "/v1/m:predict"},
        ),
    ],
)
def test_the_platforms_variables_work_with_their_priorities(line, expected):
    assert configs(line) == expected


@pytest.mark.parametrize(
    "line",
    [
        "MAX_INPUT_TOKENS=8 MAX_INPUT_LENGTH=9",
        "MAX_BATCH_SIZE=8 HF_BATCH_SIZE=4",
        "MAX_TOTAL_TOKENS=4096 HF_SEQUENCE_LENGTH=2048",
        "DTYPE=float16 HF_AUTO_CAST_TYPE=bf16",
        "NUM_SHARD=2 HF_NUM_CORES=24",
        "SM_NUM_GPUS=2 HF_NUM_CORES=24",
        "JSON_OUTPUT=true JSON_OUTPUT_DISABLE=1",
    ],
)
def test_a_contradiction_is_refused_with_both_names(line):
    first, second = (word.split("=")[0] for word in line.split())
    with pytest.raises(UsageError, match=f"^{first} .* and {second} .* differ"):
        configs(line)


NEURON = {"model_id": "M", "max_batch_size": 4, "max_input_tokens": 3686, "max_total_tokens": 4096}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "HF_MODEL_ID=M HF_NUM_CORES=24 HF_BATCH_SIZE=4 HF_SEQUENCE_LENGTH=4096 "
            "HF_AUTO_CAST_TYPE=bf16 MAX_BATCH_SIZE=4 MAX_INPUT_LENGTH=3686 MAX_TOTAL_TOKENS=4096",
            NEURON | {"num_shard": 24, "dtype": "bfloat16"},
        ),
        (
            "HF_MODEL_ID=M HF_NUM_CORES=2 HF_AUTO_CAST_TYPE=fp16 MAX_BATCH_SIZE=4 "
            "MAX_INPUT_TOKENS=3686 MAX_TOTAL_TOKENS=4096 HF_TOKEN=t",
            NEURON | {"num_shard": 2, "dtype": "float16", "hub_token": "t"},
        ),
        (
            "--model-id M --sharded true --quantize eetq --cuda-memory-fraction 0.6 "
            "HUGGINGFACE_TOKEN=t RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500 "
            "CUDA_VISIBLE_DEVICES=0,1,2,3",
            {"model_id": "M", "sharded": True, "quantize": "eetq", "cuda_memory_fraction": 0.6}
            | {"hub_token": "t", "master_addr": "localhost"},
        ),
        (
            "--model-id=M --max-concurrent-requests=4 --max-input-length=32 "
            "--max-total-tokens=64 --max-batch-size=1 HF_TOKEN=t",
            {"model_id": "M", "max_concurrent_requests": 4, "max_input_tokens": 32}
            | {"max_total_tokens": 64, "max_batch_size": 1, "hub_token": "t"},
        ),
        (
            "--model-id M --cuda-graphs 0 --port 8080 USE_FLASH_ATTENTION=False",
            {"model_id": "M", "cuda_graphs": (0,), "port": 8080, "use_flash_attention": False},
        ),
    ],
    ids=["inf2.48xlarge", "inf2.xlarge", "4xA100", "v5e-8", "2xV100"],
)
def test_a_real_deployments_settings_mean_what_they_did(line, expected):
    assert configs(line) == expected


@pytest.mark.parametrize("name", ["tgi-7d9f-x2", "0123456789ab", "localhost", "10.0.0"])
def test_a_containers_name_never_narrows_where_the_server_listens(name):
    assert configs(f"HOSTNAME={name}") == {}
    assert configs(f"HOSTNAME={name} --hostname localhost") == {"hostname": "127.0.0.1"}


@pytest.mark.parametrize("name", ["PORT", "PROMETHEUS_PORT", "MASTER_PORT", "AIP_HTTP_PORT"])
def test_a_kubernetes_services_url_is_no_port(name):
    assert configs(f"{name}=tcp://10.0.0.7:9090 SHARDLINE_SHARD_PORT=tcp://10.0.0.8:50051") == {}


@pytest.mark.parametrize("text", ["true", "True", "TRUE", "1"])
def test_a_switch_takes_any_usual_yes(text):
    assert configs(f"JSON_OUTPUT={text}") == {"json_output": True}


def test_the_log_says_which_variable_gave_each_setting(lines):
    configs(
        "PORT=1 REVISION=a HF_MODEL_REVISION=b API_KEY=k MESSAGES_API_ENABLED=true --dtype=float16"
    )
    assert lines() == [
        "Given: model_id=m [MODEL_ID], revision=b [HF_MODEL_REVISION over REVISION], "
        "dtype=float16 [--dtype], port=1 [PORT], api_key=(hidden) [API_KEY]"
    ]


def test_effective_settings_are_logged_without_secrets(lines):
    secrets = " ".join(f"{name}=s3cret{name}" for name in SECRETS)
    stated = configs(f"{secrets} --api-key s3cret --ngrok-authtoken s3cret --env HF_BATCH_SIZE=4")
    for kind in (ShardConfig, RouterConfig):
        log_effective(make_config(kind, stated | {"model_id": "m", "shard": ("a:1",)}))
    log = "\n".join(lines())
    assert "s3cret" not in log
    for shown in ("hub_token=(hidden) ", "api_key=(hidden) ", "max_batch_size=4 ", "port=3000 "):
        assert shown in log


def test_env_logs_the_platform_and_goes_on(lines):
    assert configs("-e --port 1") == {"port": 1}
    assert f"torch {version('torch')}" in lines()[0]


def test_the_default_drain_ends_before_sagemaker_or_kubernetes_would_kill():
    assert ShardConfig("m").graceful_termination_timeout + 2 * EXIT_GRACE_S < 30


@pytest.mark.parametrize(
    ("argv", "variables", "expected"),
    [
        (
            ["serve", "--json-output", "-p", "x"],
            {"LOG_LEVEL": "warn"},
            {"log_level": "warn", "json_output": True},
        ),
        (["serve", "--log-level"], {}, {}),
        (["serve"], {"LOG_LEVEL": "loud", "JSON_OUTPUT": "1"}, {"json_output": True}),
    ],
)
def test_how_to_log_is_known_even_if_another_setting_is_bad(argv, variables, expected):
    assert log_settings(argv, variables) == expected


@pytest.mark.parametrize("words", [["-V"], ["serve", "--version"]])
def test_the_launcher_is_serve_with_or_without_that_word(monkeypatch, capsys, words):
    monkeypatch.setattr(sys, "argv", ["text-generation-launcher", *words])
    monkeypatch.setattr("shardline.cli.start_logging", lambda *role, **settings: None)
    with pytest.raises(SystemExit, match="0"):
        launcher.main()
    assert (sys.argv[1:], capsys.readouterr().out) == (
        ["serve", words[-1]],
        version("shardline") + "\n",
    )
