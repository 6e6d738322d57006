"""`shardline check --instance`, at real sizes, on folders that hold only a config.json."""

import json

import pytest

from shardline.arguments import UsageError, make_config, parse
from shardline.hardware.fitting import fit
from shardline.hardware.instances import find_instance
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.record import Record
from tests.support.processes import Process


def llama(layers, hidden, heads, kv_heads, mlp, vocabulary, context, dtype):
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": dtype,
    }


LLAMA_3_70B = llama(80, 8192, 64, 8, 28672, 128256, 8192, "bfloat16")
LLAMA_31_70B = LLAMA_3_70B | {"max_position_embeddings": 131072}
CODE_LLAMA_7B = llama(32, 4096, 32, 32, 11008, 32016, 16384, "bfloat16")
LLAMA_3_8B = llama(32, 4096, 32, 8, 14336, 128257, 8192, "bfloat16")
LLAMA_2_7B = llama(32, 4096, 32, 32, 11008, 44222, 4096, "float16")

LENGTHS = "--max-batch-size 4 --max-input-tokens 3686 --max-total-tokens 4096"
A = f"--num-shard 24 --dtype bfloat16 {LENGTHS}"
B = f"--num-shard 2 --dtype float16 {LENGTHS}"
C_WITHOUT_INT8 = "--sharded true --cuda-memory-fraction 0.6"
C = f"{C_WITHOUT_INT8} --quantize eetq"
D = "--max-input-length=32 --max-total-tokens=64 --max-batch-size=1"


@pytest.fixture
def check(tmp_path):
    def check(model, instance, flags="", **variables):
        (tmp_path / "config.json").write_text(json.dumps(model))
        _, given = parse(
            ["check", str(tmp_path), "--instance", instance, *flags.split()], variables
        )
        config = make_config(ShardConfig, given)
        return fit(config, find_instance(given["instance"]), variables, Record())

    return check


# The weights are parameters x bytes / ways, plus padding, copied KV heads and int8's scales. The KV
# is tokens x layers x 2 x the device's KV heads x 128 x 2 bytes.
@pytest.mark.parametrize(
    ("model", "instance", "flags", "layout", "weight_gb", "kv_gb", "kv_tokens", "graphs"),
    [
        (LLAMA_3_70B, "ml.inf2.48xlarge", A, ("neuron", 24), 6.2, 0.67, 16384, 27),
        (CODE_LLAMA_7B, "ml.inf2.xlarge", B, ("neuron", 2), 6.7, 4.3, 16384, 27),
        (LLAMA_31_70B, "4xA100-40GB", C, ("cuda", 4), 18.7, 4.15, 50_650, 12),
        (LLAMA_3_8B, "v5e-8", D, ("tpu", 8), 2.0, 0.0021, 64, 8),
        (LLAMA_2_7B, "v5litepod-8", D, ("tpu", 8), 1.7, 0.0084, 64, 8),
    ],
    ids=["A", "B", "C", "D, Llama-3", "D, Llama-2"],
)
def test_the_deployments_fit(
    check, model, instance, flags, layout, weight_gb, kv_gb, kv_tokens, graphs
):
    found = check(model, instance, flags)
    taken = found.footprint
    assert (found.device, found.num_shard, found.replicas, taken.num_graphs) == (*layout, 1, graphs)
    assert (taken.weight_bytes / 1e9, taken.kv_bytes / 1e9, taken.kv_tokens) == pytest.approx(
        (weight_gb, kv_gb, kv_tokens), rel=0.02
    )


@pytest.mark.parametrize(
    ("model", "instance", "flags", "graphs"),
    [(LLAMA_3_70B, "ml.inf2.48xlarge", A, 8), (CODE_LLAMA_7B, "ml.inf2.xlarge", B, 8)],
)
def test_on_transformers_neuronx_the_cache_is_batch_times_length(
    check, model, instance, flags, graphs
):
    taken = check(model, instance, f"{flags} --device neuron-legacy").footprint
    assert (taken.kv_tokens, taken.num_graphs) == (4 * 4096, graphs)


def test_a_batch_that_a_paged_cache_can_share_is_too_large_for_a_dense_one(check):
    flags = f"{B} --max-batch-size 16"
    assert check(CODE_LLAMA_7B, "inf2.xlarge", flags).footprint.kv_tokens < 16 * 4096
    dense = check(CODE_LLAMA_7B, "inf2.xlarge", f"{flags} --device neuron-legacy")
    assert "--max-batch-size 7" in dense.would_fit


@pytest.mark.parametrize(
    ("model", "instance", "flags", "shortfall", "would_fit"),
    [
        (
            LLAMA_31_70B,
            "4xA100-40GB",
            C_WITHOUT_INT8,
            "need 35.3 GB on each device, where 24.0 GB",
            [
                "--quantize int8",
                "--cuda-memory-fraction 1.0",
                "--instance p4d.24xlarge --num-shard 8",
            ],
        ),
        (
            LLAMA_3_70B,
            "inf2.48xlarge",
            "--replicas 3",
            "need 17.6 GB",
            ["--quantize int8", "--num-shard 12 --replicas 2"],
        ),
        (
            LLAMA_3_70B,
            "inf2.xlarge",
            "",
            "need 70.6 GB",
            ["--instance inf2.24xlarge --num-shard 12"],
        ),
        (
            LLAMA_3_8B,
            "v5e-1",
            "--max-total-tokens 8192 --max-input-tokens 8000",
            "too few for one request",
            [
                "--quantize int8",
                "--max-total-tokens 4096 --max-input-tokens 4095",
                "--instance v6e-1 --num-shard 1",
            ],
        ),
    ],
)
def test_what_does_not_fit_is_told_what_would_and_that_is_true(
    check, model, instance, flags, shortfall, would_fit
):
    found = check(model, instance, flags)
    assert (found.footprint, found.would_fit) == (None, would_fit)
    assert shortfall in found.shortfall
    for change in would_fit:
        assert check(model, instance, f"{flags} {change}").footprint


def test_a_gpu_keeps_room_for_the_largest_step(check):
    found = check(LLAMA_3_8B, "L4", "--max-batch-prefill-tokens 32768")
    assert "a step needs about" in found.shortfall
    assert "--max-batch-prefill-tokens 16384" in found.would_fit


@pytest.mark.parametrize(
    ("instance", "dtype"),
    [("2xV100", "float16"), ("4xT4", "float16"), ("RTX2080Ti-11GB", "float16"), ("L4", "bfloat16")],
)
def test_a_gpu_without_bfloat16_is_sized_in_float16(tmp_path, instance, dtype):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    fit(ShardConfig(str(tmp_path)), find_instance(instance), {}, record := Record())
    assert [each.value for each in record if each.topic == "dtype"] == [dtype]


def test_the_hosts_memory_counts_too(check):
    wide = LLAMA_3_8B | {"num_hidden_layers": 1, "intermediate_size": 500_000}
    found = check(wide, "inf2.xlarge", "--quantize int8 --replicas 2")
    assert "of host memory, and inf2.xlarge has 17.2 GB" in found.shortfall
    assert "--instance inf2.8xlarge --num-shard 1" in found.would_fit


def test_compiling_counts_one_cores_weights_and_kv_and_then_the_compilers(check):
    taken = check(LLAMA_3_70B, "inf2.48xlarge").footprint
    needs = taken.compiling
    assert needs.tracer_bytes == pytest.approx(6.2e9 + 8.8e9 + 1.5e9, rel=0.02)
    assert (needs.num_compilers, needs.host_bytes) == (45, taken.host_bytes + 45 * 16 * 2**30)
    assert check(LLAMA_3_8B, "inf2.8xlarge").footprint.compiling.num_compilers == 7
    flags = "--device neuron-legacy --replicas 2 --quantize int8"
    legacy = check(LLAMA_3_8B, "inf2.8xlarge", flags).footprint.compiling
    assert (legacy.tracer_bytes, legacy.num_compilers) == (0, 6)
    assert check(LLAMA_3_8B, "v5e-8").footprint.compiling is None


@pytest.mark.parametrize(("instance", "warnings"), [("inf2.xlarge", 1), ("inf2.8xlarge", 0)])
def test_a_host_that_can_serve_but_may_not_compile_is_told_so(tmp_path, instance, warnings):
    (tmp_path / "config.json").write_text(json.dumps(CODE_LLAMA_7B))
    found = fit(ShardConfig(str(tmp_path)), find_instance(instance), {}, record := Record())
    assert found.footprint
    assert sum("too small to compile on" in each.value for each in record) == warnings


def test_variables_and_an_exports_settings_count(check):
    assert check(LLAMA_3_8B, "inf2.48xlarge", NEURON_RT_NUM_CORES="4").num_shard == 4
    export = {"batch_size": 2, "sequence_length": 1024, "num_cores": 8, "auto_cast_type": "fp32"}
    found = check(LLAMA_3_8B | {"neuron": export}, "inf2.48xlarge")
    assert (found.num_shard, found.footprint.kv_tokens) == (8, 2048)
    assert found.footprint.weight_bytes == pytest.approx(4.0e9, rel=0.02)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ML.inf2.24xlarge", (12, 16 * 2**30)),
        ("4 x A100-80GB", (4, 80e9)),
        ("h100", (1, 80e9)),
        ("2xRTX4090-24GiB", (2, 24e9)),
    ],
)
def test_an_instance_is_read_as_people_write_it(text, expected):
    instance = find_instance(text)
    assert (instance.hardware.count, instance.device_bytes) == expected


@pytest.mark.parametrize(
    ("model", "instance", "flags", "error", "message"),
    [
        (LLAMA_3_8B, "inf3.xlarge", "", UsageError, "such as 4xA100-40GB, or one of inf2.xlarge"),
        (LLAMA_3_8B, "v5e-2", "", UsageError, "or one of inf2.xlarge"),
        (LLAMA_3_8B, "v5e-16", "", UsageError, "spans hosts"),
        (LLAMA_3_8B, "v5e-8", "--device cuda", UsageError, "needs --device tpu"),
        (LLAMA_3_8B, "v5e-8", "--max-total-tokens 9000", Refusal, "context is 8192"),
        (
            LLAMA_2_7B | {"architectures": ["LlamaForSequenceClassification"]},
            "v5e-8",
            D,
            Refusal,
            "LlamaForSequenceClassification is not a causal",
        ),
        (LLAMA_3_8B, "2xV100", "--dtype bfloat16", Refusal, "Use --dtype float16"),
        ({"model_type": "bloom"}, "v5e-8", "", Refusal, "bloom models run on transformers"),
    ],
)
def test_what_cannot_be_sized_is_refused(check, model, instance, flags, error, message):
    with pytest.raises(error, match=message):
        check(model, instance, flags)


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        (C, 0, ["1 shard split 4 ways", "18.7 GB of weights", "KV capacity", "OK: it fits"]),
        (C_WITHOUT_INT8, 1, ["does not fit 4xA100-40GB", "It would fit with --quantize int8; or"]),
        (f"{C} --json", 0, ['"num_shard": 4', '"kv_tokens": 50']),
    ],
)
def test_the_command_prints_the_answer(tmp_path, flags, status, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_31_70B))
    with Process("check", tmp_path, "--instance", "4xA100-40GB", *flags.split()) as process:
        assert process.wait_for_exit() == status
        assert [text for text in expected if text not in process.log] == []


GEMMA_3_27B = llama(62, 5376, 32, 16, 21504, 262208, 131072, "bfloat16") | {
    "model_type": "gemma3_text",
    "head_dim": 128,
    "sliding_window": 1024,
}
QWEN_35_9B = llama(32, 4096, 16, 4, 12288, 248320, 262144, "bfloat16") | {
    "model_type": "qwen3_5_text"
}


@pytest.mark.parametrize("instance", ["H100", "v6e-4"])
def test_windows_let_gemma_3_hold_several_times_more_tokens(check, instance):
    flags = "--max-total-tokens 32768 --max-batch-size 256"
    windowed = check(GEMMA_3_27B, instance, flags).footprint
    full = check(GEMMA_3_27B | {"sliding_window": None}, instance, flags).footprint
    assert windowed.kv_bytes == pytest.approx(full.kv_bytes, rel=0.01)
    assert windowed.kv_tokens > 3.3 * full.kv_tokens


def test_the_flags_tokens_fit_a_windowed_model_however_short_the_requests_are(check):
    flags = "--max-total-tokens 4096 --max-batch-total-tokens 16384"
    taken = check(GEMMA_3_27B, "H100", flags).footprint
    assert taken.kv_tokens == 16384
    assert taken.kv_bytes > 16384 * 62 * 2 * 16 * 128 * 2


def test_recurrent_state_takes_up_to_half_of_the_memory_and_then_bounds_the_batch(check):
    slot_bytes, token_bytes = 24 * 4 * (32 * 128 * 128 + 3 * 8192), 8 * 2 * 4 * 256 * 2
    roomy, tight = (check(QWEN_35_9B, gpu).footprint for gpu in ("H200", "L4"))
    slots = [
        (each.kv_bytes - each.kv_tokens * token_bytes) // slot_bytes for each in (roomy, tight)
    ]
    assert (roomy.max_batch_size, slots[0]) == (256, 2 * 256 + 1)
    assert slots[1] * slot_bytes == pytest.approx(tight.kv_bytes / 2, rel=0.05)
    assert 0.7 * slots[1] < tight.max_batch_size < 0.8 * slots[1]


def test_a_batch_that_is_asked_for_gets_its_slots_or_is_refused(check):
    assert check(QWEN_35_9B, "L4", "--max-batch-size 64").footprint.max_batch_size == 64
    found = check(QWEN_35_9B, "L4", "--max-batch-size 200")
    assert "requests' recurrent state" in found.shortfall
    remedy = found.shortfall.rpartition("set ")[2].rstrip(".").replace(" to", "")
    assert remedy in found.would_fit
    assert check(QWEN_35_9B, "L4", remedy).footprint.max_total_tokens >= 4096
