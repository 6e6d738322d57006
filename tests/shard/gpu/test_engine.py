"""Whole engines on a GPU, against transformers and against the CPU."""

import gc
import logging
from dataclasses import replace

import pytest
import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import ErrorCode, Refusal
from shardline_shard.base.request import Request, Sampling
from shardline_shard.executors.memory import BYTES_PER_LOGIT, FUSED_BYTES_PER_LOGIT
from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.gpu import launches
from shardline_shard.ops.gpu.runtime import open_gpu
from shardline_shard.sampling.answers import answer
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.sampler import Candidates
from shardline_shard.startup.selfcheck.choices import Sieve
from tests.support import gpus, quantisers
from tests.support.adapters import save_adapters, trained
from tests.support.breadth import TYPICAL, mostly_slow
from tests.support.engines import finish_all, generate, load, random_prompts, tokens_of
from tests.support.fake_gpu import H100
from tests.support.fake_gpu.tensors import HOST_READS, GpuTensors, device_of
from tests.support.gpus import assert_greedy
from tests.support.models import FAMILIES, POISON, Reference, edit_json, save_tiny
from tests.support.sampler_faults import SAMPLER_FAULTS
from tests.support.sampling import random_step
from tests.support.updating import assert_updates_match

SMALL_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, "gemma2"))
def test_every_family_gives_transformers_tokens_on_the_kernels(gpu, tmp_path, family):
    gpus.compare_engine(gpu, tmp_path, family)


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, *TYPICAL))
def test_every_family_gives_transformers_tokens_in_plain_torch(gpu, tmp_path, family, caplog):
    model = save_tiny(tmp_path, family)
    caplog.set_level(logging.INFO)
    loaded = load(model, device=gpu.device.type, disable_custom_kernels=True)
    assert loaded.device.endswith("plain torch)")
    assert "No CUDA graphs are captured" in caplog.text
    assert_greedy(model, loaded.engine)


def test_a_padded_graph_holds_experts_and_recurrent_layers(plug_in, tmp_path):
    runtime, model = plug_in(processors=1), save_tiny(tmp_path, "qwen3_5_moe_text", **SMALL_HYBRID)
    engine = load(model, device="cuda", cuda_graphs=(2,)).engine
    runtime.num_replays, at_start = 0, set(runtime.compiled)
    assert_greedy(model, engine, lengths=(3, 2), counts=(2, 4))
    assert runtime.compiled == at_start
    assert runtime.num_replays == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_moe_text"])
def test_a_second_turn_with_drafts_starts_from_the_prefix_cache(gpu, tmp_path, family):
    gpus.compare_conversation(gpu, tmp_path, family)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_on_a_hybrids_experts_compile_nothing_after_start_up(plug_in, tmp_path):
    runtime = plug_in(processors=1)
    model = save_tiny(tmp_path / "model", "qwen3_5_moe_text", **SMALL_HYBRID)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    listed, references = save_adapters(
        model,
        tmp_path,
        mixers={"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"], "r": 1},
        experts={"target_modules": ["q_proj"], "target_parameters": experts},
    )
    engine = load(model, device="cuda", cuda_graphs=(1,), lora_adapters=listed).engine
    at_start, [prompt] = set(runtime.compiled), random_prompts([19])
    requests = [Request(prompt, 3, ignore_eos=True, adapter=name) for name in references]
    for request, tokens in zip(requests, generate(engine, requests), strict=True):
        assert len(tokens) == 3
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        references[request.adapter].assert_greedy(prompt, ids, logprobs)
    assert runtime.compiled == at_start


@pytest.mark.slow
def test_int8_experts_and_chunks_in_float16_stay_near_the_cpu(plug_in, tmp_path):
    """The reference has the same codes, and float32 arithmetic."""
    model = save_tiny(tmp_path, "qwen3_5_moe_text", dtype=torch.float16, spread=0.1)
    request = Request(*random_prompts([40]), 3, ignore_eos=True, prompt_logprobs=True)

    def logprobs(engine):
        engine.submit(request)
        [outputs] = finish_all(engine).values()
        return [t.logprob for each in outputs for t in (*each.prompt_tokens, *each.tokens)][1:]

    expected = logprobs(load(model, quantize="int8", disable_custom_kernels=True).engine)
    runtime = plug_in(processors=1)
    engine = load(model, device="cuda", quantize="int8", cuda_graphs=(1,)).engine
    at_start = set(runtime.compiled)
    assert logprobs(engine) == pytest.approx(expected, abs=0.01)
    assert runtime.compiled == at_start


def test_a_model_that_transformers_runs_is_on_the_gpu_too(gpu, tmp_path):
    gpus.compare_foreign_engine(gpu, tmp_path)


def test_transformers_model_builds_no_attention_plan_for_each_length(plug_in, tmp_path):
    runtime, model = plug_in(H100), save_tiny(tmp_path, "gpt_neox", intermediate_size=8)
    engine = load(model, device="cuda", dtype="bfloat16").engine
    [tokens] = generate(engine, [Request((5, 6), 3, ignore_eos=True)])
    assert len(tokens) == 3
    assert not runtime.attention_plans


def test_a_fatal_error_in_transformers_model_ends_the_shard(plug_in, tmp_path):
    plug_in()
    engine = load(save_tiny(tmp_path, "gpt_neox", intermediate_size=8), device="cuda").engine
    with pytest.raises(RuntimeError, match="device-side assert"):
        generate(engine, [Request((5, 10**6), 1)])  # past the embeddings


def test_running_out_of_memory_in_transformers_model_ends_only_that_request(plug_in, tmp_path):
    runtime, model = plug_in(), save_tiny(tmp_path, "gpt_neox", intermediate_size=8)
    engine = load(model, device="cuda").engine
    runtime.limit_bytes = runtime.used_bytes + 400_000
    large = engine.submit(Request(*random_prompts([500]), 1))
    [output] = finish_all(engine)[large]
    assert output.end.code is ErrorCode.INTERNAL
    assert "out of memory" in str(output.end)
    assert_greedy(model, engine)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [{}, {"model_type": "qwen3_5_moe_text", **SMALL_HYBRID}])
def test_int8_in_float16_passes_the_self_check(gpu, tmp_path, shape):
    gpus.run_self_check(gpu, tmp_path, "float16", "int8", **shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_shares_a_step_with_its_base_and_no_graph_leaves_it_out(gpu, tmp_path):
    model = save_tiny(tmp_path / "model", num_hidden_layers=1)
    options = {"target_modules": "all-linear", "use_dora": True}
    listed, references = save_adapters(model, tmp_path, tuned=options)
    engine = load(model, device=gpu.device.type, cuda_graphs=(2,), lora_adapters=listed).engine
    graphs, [prompt] = engine._executor.decoder.ops.graphs, random_prompts([3])
    requests = [
        Request(prompt, count, ignore_eos=True, adapter=name)
        for name, count in {"tuned": 2, "": 3}.items()
    ]
    # The second round's graph was captured before its prompts ran.
    replies = [tokens for _ in range(2) for tokens in generate(engine, requests)]
    for request, tokens in zip(requests * 2, replies, strict=True):
        assert len(tokens) == request.max_new_tokens
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        references[request.adapter].assert_greedy(prompt, ids, logprobs)
    assert gpu.device.type != "cuda" or len(graphs._graphs) == 2  # DoRA's steps have their own


def test_a_request_that_overflows_spoils_no_other(gpu, scripted_model):
    engine = load(
        scripted_model, device=gpu.device.type, cuda_graphs=(2,), max_total_tokens=32
    ).engine
    texts = (POISON, " one two")
    prompts = (engine.vocabulary.tokenizer.encode(t, add_special_tokens=False).ids for t in texts)
    bad, good = (engine.submit(Request(tuple(prompt), 2)) for prompt in prompts)
    outputs = finish_all(engine)
    assert outputs[bad][-1].end.code is ErrorCode.NON_FINITE
    assert " three four".startswith("".join(token.text for token in tokens_of(outputs[good])))
    assert len(tokens_of(outputs[good])) == 2


def test_decoding_replays_a_graph_up_to_the_largest_size(plug_in, tiny_model):
    runtime = plug_in()
    loaded = load(tiny_model, device="cuda", cuda_graphs=(2,))
    assert loaded.device.endswith("Triton, graphs for batches of 2)")
    runtime.num_replays, at_start = 0, set(runtime.compiled)
    assert_greedy(tiny_model, loaded.engine, lengths=(3, 15, 2), counts=(4, 3, 2))
    assert runtime.compiled == at_start
    assert runtime.num_replays == 2  # not for the prompts, nor for the step of three


def test_an_engines_graphs_outlive_anothers(gpu, tiny_model):
    engines = [load(tiny_model, device=gpu.device.type, cuda_graphs=(1,)).engine for _ in range(2)]
    del engines[0]
    gc.collect()
    gpu.runtime.empty_cache()
    assert_greedy(tiny_model, engines[0], lengths=[2], counts=[2])


def test_scoring_a_prompt_of_a_graphs_size_replays_nothing(plug_in, tiny_model):
    runtime, [prompt] = plug_in(), random_prompts([4])
    engine = load(tiny_model, device="cuda", cuda_graphs=(4,)).engine
    runtime.num_replays = 0
    engine.submit(Request(prompt, 1, prompt_logprobs=True))
    [[output]] = finish_all(engine).values()
    expected = Reference(tiny_model).logprobs(prompt)[range(3), prompt[1:]].tolist()
    assert [t.logprob for t in output.prompt_tokens[1:]] == pytest.approx(expected, abs=1e-3)
    assert runtime.num_replays == 0


@pytest.mark.parametrize("spelled", [range(20), range(0, 20, 2)])
def test_the_gpu_chooses_what_the_host_would(gpu, spelled):
    gpus.compare_samplers(gpu, spelled, is_fused=False)


@pytest.mark.parametrize(
    ("size", "spelled", "count"),
    [
        (20, range(20), 30),
        (70, range(0, 70, 2), 25),
        pytest.param(100, range(97), 400, marks=pytest.mark.slow),
    ],
)
def test_the_samplers_kernel_chooses_what_the_host_would(gpu, monkeypatch, size, spelled, count):
    monkeypatch.setattr(launches, "SAMPLED_AT_ONCE", 32)
    gpus.compare_samplers(gpu, spelled, size, count)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_the_next_step_is_launched_before_the_host_waits_and_masks_are_made_meanwhile(
    plug_in, tmp_path, monkeypatch, has_kernels
):
    class Noting(Sieve):
        def look_ahead(self, token_ids, prompt_length):
            events.append("mask")

    def requests():
        drawn = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=2, presence_penalty=1)
        own = [{"sampling": drawn, "stop": ("no such text",)}, {"guide": Noting(999)}]
        return [Request((5, 6 + i), 4, ignore_eos=True, **each) for i, each in enumerate(own)]

    model, events = save_tiny(tmp_path, num_hidden_layers=1), []
    expected = generate(load(model).engine, requests())
    runtime = plug_in(processors=1)
    engine = load(model, device="cuda", cuda_graphs=(2,), disable_custom_kernels=not has_kernels)
    forward, runtime.waits = Decoder.forward, events
    monkeypatch.setattr(Decoder, "forward", lambda *a: events.append("launch") or forward(*a))
    events.clear()
    got = generate(engine.engine, requests())
    assert events == ["launch", *["launch", "event", "mask"] * 3, "event", "mask"]
    assert [[t.id for t in own] for own in got] == [[t.id for t in own] for own in expected]


def test_no_request_needs_its_logits_on_the_host(plug_in, tiny_model, monkeypatch):
    def requests():
        drawn = Sampling(temperature=0.8)
        samplings = [Sampling(), Sampling(top_k=5), drawn, replace(drawn, top_k=9, typical_p=0.5)]
        samplings += [replace(drawn, top_p=0.9, repetition_penalty=2, logit_bias=((7, 3.0),))]
        extras = [{"top_n_tokens": 3, "prompt_logprobs": True}, {"guide": Sieve(999)}]
        options = [*({"sampling": each} for each in samplings), *extras]
        prompts = random_prompts([3, 9, 4, 5, 6, 7, 8])
        return [Request(prompt, 4, **own) for prompt, own in zip(prompts, options, strict=True)]

    expected = generate(load(tiny_model).engine, requests())
    plug_in()
    engine = load(tiny_model, device="cuda", disable_custom_kernels=True).engine
    call, fetched = GpuTensors.__torch_function__, []

    def noting(self, function, types, args=(), kwargs=None):
        is_read = function.__name__ in HOST_READS or any(
            each == "cpu" for each in args[1:2] if isinstance(each, str)
        )
        if is_read and device_of(args[0]):
            fetched.append(args[0].numel())
        return call(self, function, types, args, kwargs)

    monkeypatch.setattr(GpuTensors, "__torch_function__", noting)
    ids = [[[t.id for t in own] for own in x] for x in (generate(engine, requests()), expected)]
    assert 0 < max(fetched) <= 3 * (7 + 6)  # three numbers for each row
    assert ids[0] == ids[1]


@pytest.mark.parametrize(("fault", "message"), SAMPLER_FAULTS)
def test_a_wrong_sampler_on_a_gpu_blocks_readiness(plug_in, tiny_model, tmp_path, fault, message):
    plug_in()
    settings = {"disable_custom_kernels": True, "skip_self_check": False, "cache_dir": tmp_path}
    with fault(Candidates), pytest.raises(Refusal, match=f"the sampler is wrong: {message}"):
        load(tiny_model, device="cuda", max_batch_size=2, max_total_tokens=64, **settings)


@pytest.mark.parametrize(
    "most", [BYTES_PER_LOGIT, pytest.param(FUSED_BYTES_PER_LOGIT, marks=pytest.mark.slow)]
)
def test_sampling_stays_within_the_memory_that_is_planned_for_it(plug_in, most):
    runtime, size, peak = plug_in(), 4096, [0]
    gpu = open_gpu(ShardConfig("", device="cuda"), 0)
    plan, logits = random_step(0, size, 40)
    rows = torch.cat(logits).bfloat16().to(gpu.device)
    count = runtime.count_bytes
    runtime.count_bytes = lambda more: (count(more), peak.append(runtime.used_bytes))
    chooser = Chooser(size, range(size - 5))
    if most == FUSED_BYTES_PER_LOGIT:
        chooser.kernel = launches.Kernels(rows.dtype, gpu).choose
    answer(chooser, plan, [rows])
    assert most / 2 < max(peak) / rows.numel() <= most


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", mostly_slow(["gptq", "mxfp4", "qlora"], "qlora"))
def test_packed_weights_are_captured_and_compile_nothing_after_start_up(plug_in, tmp_path, name):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    folder = save_tiny(tmp_path / "base", "gpt_oss" if name == "mxfp4" else "llama", **shape)
    reference = getattr(quantisers, name, quantisers.bitsandbytes)(folder)
    if name == "qlora":
        reference.save_pretrained(tmp_path / "widened")
        reference = trained(tmp_path / "widened", {"target_modules": "all-linear"})
        reference.save_pretrained(tmp_path / name)
        edit_json(tmp_path / name / "adapter_config.json", base_model_name_or_path=str(folder))
        folder = tmp_path / name
    runtime = plug_in(processors=1)
    engine = load(folder, device="cuda", cuda_graphs=(2,)).engine
    runtime.num_replays, at_start = 0, set(runtime.compiled)
    assert_greedy(reference, engine, lengths=(19, 2), counts=(2, 4))
    assert (runtime.compiled, runtime.num_replays) == (at_start, 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_updates_compile_nothing_and_the_captured_graphs_follow_them(plug_in, tmp_path):
    old, new = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (1, 2))
    runtime = plug_in(processors=1)
    own = {"update_root": str(tmp_path), "max_loras": 2, "max_lora_rank": 4}
    model = load(old, device="cuda", cuda_graphs=(1, 4), **own)
    at_start = set(runtime.compiled)
    assert_updates_match(model, tmp_path, old, new, count=3)
    assert runtime.compiled == at_start


@pytest.mark.slow
def test_8_bit_kv_passes_the_self_check(gpu, tmp_path):
    gpus.run_self_check(gpu, tmp_path, "float16", kv_cache_dtype="fp8_e4m3fn")


@pytest.mark.parametrize(
    ("family", "device", "message"),
    [
        ("llama", "cpu", "needs a GPU or a TPU, and this is cpu"),
        ("llama", "neuron", "needs a GPU or a TPU, and this is neuron"),
        ("gpt_neox", "cuda", "run on transformers, which cannot take --kv-cache-dtype"),
    ],
)
def test_8_bit_kv_is_refused_where_it_cannot_be_held(plug_in, tmp_path, family, device, message):
    plug_in()
    with pytest.raises(Refusal, match=message):
        load(save_tiny(tmp_path, family), device=device, kv_cache_dtype="fp8_e5m2")
