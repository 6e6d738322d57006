"""The static-shape graphs and their executor, run op by op on the CPU."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from shardline_shard.base.errors import ErrorCode, Refusal
from shardline_shard.base.plan import Choice, Chunk
from shardline_shard.base.request import Request, Sampling
from shardline_shard.executors.static import sampling, xla
from shardline_shard.executors.static.buckets import (
    BLOCK_SIZE,
    Ladder,
    buckets_for,
    sampler_buckets,
)
from shardline_shard.executors.static.graph import Graph
from shardline_shard.ops.block_tables import BlockTables
from shardline_shard.ops.plain import PlainOps
from shardline_shard.ops.spans import Spans
from shardline_shard.sampling import answers
from shardline_shard.sampling.rows import FRACTION, settings_at, steerings_of
from shardline_shard.sampling.sampler import Candidates
from tests.bench import padding
from tests.support import engines, reference_sampler
from tests.support.engines import assert_matches, finish_all, generate, random_prompts, tokens_of
from tests.support.models import Reference, edit_tensors, save_tiny
from tests.support.sampler_faults import SAMPLER_FAULTS
from tests.support.static import MANY_EXPERTS, SETTINGS, Uncompiled, assert_features_match
from tests.support.tools import ROOT


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(xla, "XlaRuntime", Uncompiled)


def load(model, **settings):
    return engines.load(model, **{"device": "xla", "max_batch_size": 4} | settings).engine


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("qwen3_5_moe_text", MANY_EXPERTS, {"num_shard": 2}),
        ("gemma3_text", {}, {}),
        pytest.param("qwen3_5_text", {}, {"num_shard": 4}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {}, {"max_batch_prefill_tokens": 150}, marks=pytest.mark.slow),
    ],
)
def test_drafts_scores_and_cached_prefixes_match_with_every_kind_of_state(
    tmp_path, family, shape, settings
):
    model = save_tiny(tmp_path, family, **shape)
    assert_features_match(model, load(model, **SETTINGS | settings))


def test_a_chain_goes_on_in_the_next_run_and_its_drafts_stay_together(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "qwen3_5_moe_text", **MANY_EXPERTS)
    executor, [ids], runs = (
        load(model, **SETTINGS | {"max_batch_size": 5})._executor,
        random_prompts([12]),
        [],
    )
    bring, reference, ids = executor._bring, Reference(model), [*ids]
    for _ in range(4):
        ids.append(int(reference.logprobs(ids)[-1].argmax()))

    def record(spans):
        runs.append([(span.start, span.slots, span.num_drafted) for span in spans])
        bring(spans)

    def chunk(start, end, slots, num_drafted=0):
        return Chunk(Request((*ids[:9],), 9), ids[:end], start, end, [[0]], (), num_drafted, slots)

    [*executor.run([chunk(0, 10, (0, 0))])]
    monkeypatch.setattr(executor, "_bring", record)
    other = Chunk(Request((5,), 9), [5], 0, 1, [[1]], (), 0, (2, 2))
    _, result = executor.run([other, chunk(10, 15, (0, 1), 3)])
    assert runs == [
        [(0, (2, 2), 0), (10, (0, 1), 0), (11, (1, 1), 0)],
        [(12, (1, 1), 1), (13, (1, 1), 1), (14, (1, 1), 1)],
    ]
    # Slot 0 is still the copy that it was, and slot 1 has none of the drafts.
    later = executor.run([chunk(10, 12, (0, 3)), chunk(12, 13, (1, 1))])
    for start, own in zip((12, 12, 13), (result, *later), strict=True):
        logprobs = [each.logprob for each in own.choices]
        reference.assert_greedy(ids[:start], [each.id for each in own.choices], logprobs)
    assert len(result.confirmed) == 3


def test_every_bucket_matches_with_a_pool_for_each_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(Uncompiled, "least_pool_bytes", 0)
    save_tiny(tmp_path, max_position_embeddings=1024, mlp_bias=True, attention_bias=True)
    engine = load(tmp_path, num_shard=2, prefill_chunking=False, prefix_caching=False)
    assert_matches(tmp_path, engine, random_prompts([2, 300, 600, 900]))


def by_rows(num_devices, matrix=PlainOps.matrix):
    def rounded_first(self, parts, shape, bias, *, delicate=False, **options):
        if not options.get("in_layer"):
            return matrix(self, parts, shape, bias, delicate=delicate, **options)
        whole = torch.cat([*parts])
        parts = whole.unflatten(1, (num_devices if shape[1] != 96 else 1, -1))
        scales = parts.abs().amax(2, keepdim=True) / 127
        whole = whole if delicate else ((parts / scales).round() * scales).flatten(1)
        return matrix(self, [whole], shape, bias, delicate=True, **options)

    return rounded_first


@pytest.mark.parametrize(
    ("family", "num_devices"), [("llama", 1), ("llama", 2), ("qwen3_5_moe_text", 1)]
)
def test_int8_gives_what_the_same_codes_give_on_the_cpu(tmp_path, monkeypatch, family, num_devices):
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
    save_tiny(tmp_path, family, **shape | ({} if family == "llama" else MANY_EXPERTS))
    requests = [Request(prompt, 8, ignore_eos=True) for prompt in random_prompts([3, 70])]
    ours = generate(load(tmp_path, quantize="int8", num_shard=num_devices), requests)
    # Plain torch, since the CPU's kernels round their inputs too.
    own = {"quantize": "int8", "disable_custom_kernels": True}
    monkeypatch.setattr(PlainOps, "matrix", by_rows(num_devices))
    plain = engines.load(tmp_path, **own)
    theirs = generate(plain.engine, requests)
    for own, other in zip(ours, theirs, strict=True):
        assert [t.id for t in own] == [t.id for t in other]
        assert [t.logprob for t in own] == pytest.approx([t.logprob for t in other], abs=1e-3)


def test_every_way_of_sampling_gives_the_cpus_tokens_and_logprobs(tiny_model):
    [prompt], warm = random_prompts([9]), Sampling(temperature=0.8, seed=3)
    plain = Request(prompt, 12, ignore_eos=True)
    changes = [
        {},
        {"top_k": 3},
        {"top_p": 0.3},
        {"typical_p": 0.3},
        {"repetition_penalty": 9.0},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"logit_bias": ((9, 5.0),)},
    ]
    requests = [replace(plain, sampling=replace(warm, **change)) for change in changes]
    requests += [replace(requests[0], sampler_logprobs=True), replace(plain, top_n_tokens=2)]
    ours = generate(load(tiny_model, max_batch_size=16), requests)
    for own, other in zip(ours, generate(engines.load(tiny_model).engine, requests), strict=True):
        assert [(t.id, len(t.top)) for t in own] == [(t.id, len(t.top)) for t in other]
        assert [t.logprob for t in own] == pytest.approx([t.logprob for t in other], abs=1e-3)


@given(
    st.integers(0, 2**64 - 1),
    st.sampled_from([0, 1e-300, 0.3, 1, 1e300]),
    st.sampled_from([3, 256, 1000]),
    st.booleans(),
)
def test_the_graph_chooses_as_the_host_does(seed, temperature, size, after_sampler):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 4, size).round().astype(np.float32)  # with ties
    is_spelled = np.append(rng.random(size - 1) < 0.7, True)
    own = Sampling(temperature=temperature, seed=seed)
    request = Request((1,), 9, sampling=own, sampler_logprobs=after_sampler)
    chunk = Chunk(request, [1, 2], 1, 2, [[0]], range(0))
    draws = torch.tensor(settings_at(steerings_of([chunk]), [1])[:, : sampling.NUM_UNFILTERED])
    mask = torch.from_numpy(np.packbits(is_spelled, bitorder="little"))[None]
    rows = torch.from_numpy(logits)[None]
    [(token_id, logprob, _)] = (
        sampling.SamplerGraph(mask, size, 1).choose(rows, rows, mask, draws.float())[0].tolist()
    )
    ours = Choice(int(token_id), logprob)
    theirs = reference_sampler.choose(logits, request, chunk.token_ids, np.flatnonzero(is_spelled))
    assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=1e-4))


def test_requests_that_arrive_together_share_a_prefix(tiny_model):
    [shared], engine = random_prompts([2 * BLOCK_SIZE]), load(tiny_model)
    prompts = [(*shared, 7, 8), (*shared, 9), (*shared, 10, 11)]
    sequences = [engine.submit(Request(prompt, 4, ignore_eos=True)) for prompt in prompts]
    outputs, reference = finish_all(engine), Reference(tiny_model)
    assert [outputs[each][-1].end.cached_tokens for each in sequences] == [0, 128, 128]
    for prompt, sequence in zip(prompts, sequences, strict=True):
        tokens = tokens_of(outputs[sequence])
        reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])


def test_prompt_logprobs_are_real(tiny_model):
    [prompt], engine = random_prompts([70]), load(tiny_model, max_batch_prefill_tokens=30)
    sequence = engine.submit(Request(prompt, 1, prompt_logprobs=True))
    scored = [t.logprob for output in finish_all(engine)[sequence] for t in output.prompt_tokens]
    expected = Reference(tiny_model).logprobs(prompt)[range(69), prompt[1:]]
    assert scored[1:] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"device": "cpu"}, {"device": "cpu", "disable_custom_kernels": True}], ids=str
)
def test_a_request_that_overflows_fails_alone_and_spoils_no_block(tiny_model, folder, settings):
    poison, [shared] = 357, random_prompts([BLOCK_SIZE])
    edit_tensors(
        folder / "model.safetensors", lambda t: t["model.embed_tokens.weight"][poison].fill_(1e30)
    )
    engine = load(folder, **settings)
    bad = engine.submit(Request((*shared, poison, 9, 10, 11), 4))
    good = engine.submit(Request((*shared, 6, 7), 4, ignore_eos=True))
    outputs = finish_all(engine)
    assert outputs[bad][-1].end.code is ErrorCode.NON_FINITE
    assert outputs[good][-1].end.cached_tokens == BLOCK_SIZE
    assert_matches(tiny_model, engine, random_prompts([1, 2], seed=1))


def test_a_request_that_overflows_spoils_no_recurrent_state_but_its_own(tmp_path):
    poison, [shared] = 357, random_prompts([BLOCK_SIZE + 9])
    model = save_tiny(tmp_path, "qwen3_5_moe_text", **MANY_EXPERTS)

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][poison], tensors["lm_head.weight"][poison] = 1e30, 0

    edit_tensors(model / "model.safetensors", spoil)
    engine = load(model, **SETTINGS)
    prompts = (*shared, poison, 9), (poison,), (*shared, 6, 7), (8,)
    sequences = [engine.submit(Request(prompt, 4, ignore_eos=True)) for prompt in prompts]
    outputs, reference = finish_all(engine), Reference(model)
    assert {outputs[each][-1].end.code for each in sequences[:2]} == {ErrorCode.NON_FINITE}
    for prompt, sequence in zip(prompts[2:], sequences[2:], strict=True):
        tokens = tokens_of(outputs[sequence])
        reference.assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    assert_matches(model, engine, random_prompts([1, 2, 3, 4], seed=1))


def test_drafts_take_only_the_spare_rows_of_a_decode_graph(scripted_model):
    engine = load(scripted_model, speculate=8, max_total_tokens=128)
    x = engine.vocabulary.tokenizer.token_to_id("x")
    for _ in "ab":
        engine.submit(Request((x,) * 9, 20))
    assert max(len(engine.step()) for _ in range(6)) == 4


def test_a_graph_that_chooses_wrongly_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(Candidates, "best", lambda self: self.scores[:, :1] * 0)
    with pytest.raises(Refusal, match=r"graph decode 1 x 512 chose token 0, which is not"):
        load(tiny_model)


def test_weights_that_do_not_fit_are_refused_before_they_load(tiny_model, monkeypatch):
    monkeypatch.setattr(Uncompiled, "memory_bytes", 1000)
    with pytest.raises(Refusal, match=r"weights need .* on each device.*--num-shard"):
        load(tiny_model)


def test_the_default_buckets_are_those_that_the_docs_list():
    limits = engines.limits_with(8192, 131_072, device="tpu")
    tokens = defaultdict(list)
    for bucket in buckets_for(limits):
        kind, _, context = str(bucket).partition(" x ")
        tokens[kind].append(f"{int(context):,}")
    page = (ROOT / "docs/devices.md").read_text()
    assert all(f"| {kind} | {'; '.join(own)} |" in page for kind, own in tokens.items())
    assert f"That is {len(buckets_for(limits))} graphs" in page
    assert f"the sampler adds {len(sampler_buckets(limits))}" in page


@pytest.mark.parametrize(("num_blocks", "size"), [(130, 16), (600, 64), (10**6, 256)])
def test_the_default_batch_is_what_the_kv_holds(num_blocks, size):
    assert engines.limits_with(num_blocks, 8192, device="tpu").max_batch_size == size


@given(st.data())
def test_any_step_is_cut_into_runs_that_fit_their_graphs(data):
    batch, total = data.draw(st.integers(1, 300)), data.draw(st.integers(2, 20_000))
    longest, drafts = -(-total // BLOCK_SIZE), data.draw(st.integers(0, 8))
    own = {"max_batch_size": batch, "max_total_tokens": total, "speculate": drafts}
    own["max_batch_prefill_tokens"] = data.draw(st.integers(1, 3000))
    limits = engines.limits_with(
        data.draw(st.integers(1, 30)) * longest + 2, total, device="tpu", **own
    )
    ladder = Ladder(buckets_for(limits))
    count = st.just(1) | st.integers(1, ladder.most_prefill_tokens)
    spans = data.draw(st.lists(st.tuples(count, st.integers(1, longest)), min_size=1, max_size=40))
    drafted = min(drafts, batch - 1)
    counts, blocks = zip(*spans, *[(1, longest)] * (1 + drafted), strict=True)
    joined, end = range(len(spans) + 2, len(counts)), 0
    for own, bucket in ladder.runs(counts, blocks, joined):
        assert own.start == end not in joined
        assert all((n == 1) == (bucket.tokens == 1) for n in counts[own])
        assert sum(-(-n // bucket.tokens) for n in counts[own]) <= bucket.rows
        assert sum(blocks[own]) <= bucket.blocks
        end = own.stop
    assert end == len(counts)


def test_padding_wastes_under_a_quarter_of_a_chat_load():
    waste = padding.simulate("Llama-3-8B", num_clients=64, num_requests=200)
    assert 0 < waste.arithmetic < 0.25
    assert 0 < waste.kv < 0.25


def runs_of(engine):
    """From now on, each graph that runs and each read of the device."""
    executor, events = engine._executor, []
    for bucket, run in executor._compiled.items():
        executor._compiled[bucket] = lambda x, b=bucket, run=run: events.append(str(b)) or run(x)
    return events


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_short_prompts_share_a_prefill_and_a_long_one_stops_and_widens_nobody(tmp_path, family):
    shape = {"max_position_embeddings": 2048, **(MANY_EXPERTS if family != "llama" else {})}
    model = save_tiny(tmp_path, family, **shape)
    engine = load(model, max_batch_size=16, prefix_caching=False)
    prompts, events = random_prompts([33, 2, 64, 20, 31, 1100]), runs_of(engine)
    requests = [
        Request(prompt, 6 if len(prompt) < 99 else 2, ignore_eos=True) for prompt in prompts
    ]
    for prompt, tokens in zip(prompts, generate(engine, requests), strict=True):
        Reference(model).assert_greedy(prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    few = "decode 16 x 6144"  # where 16 contexts like the long one would take 18,432
    assert events == [
        "prefill 512 x 1024",
        few,
        "prefill 512 x 1024",
        few,
        "prefill 512 x 2048",
        *[few] * 3,
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_step_takes_its_tokens_from_any_number_of_runs_before_they_are_read(
    tmp_path, monkeypatch, family
):
    model = save_tiny(tmp_path, family, **{} if family == "llama" else MANY_EXPERTS)
    drawn = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=2)
    requests = [
        Request(prompt, 3, sampling=drawn if index % 2 else Sampling(), ignore_eos=True)
        for index, prompt in enumerate(random_prompts([1, 5, 1, 9]))
    ]
    engine = load(model)
    events, fetch = runs_of(engine), answers.fetch
    monkeypatch.setattr(answers, "fetch", lambda x: lambda: events.append("read") or fetch(x)())
    got = generate(engine, requests)
    steps = " ".join(
        each.split()[0] for each in events if each.startswith(("decode", "pre", "read"))
    )
    # Only the first two runs of four are read before the next step is launched.
    assert steps.startswith("decode prefill decode prefill read read decode read")
    expected = generate(engines.load(model).engine, requests)
    assert [[t.id for t in own] for own in got] == [[t.id for t in own] for own in expected]


@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_8_bit_kv_holds_twice_the_tokens_and_stays_near(tmp_path, monkeypatch, kv_cache_dtype):
    monkeypatch.setattr(Uncompiled, "memory_bytes", 2**20)
    model = save_tiny(tmp_path / "model", spread=0.05, dtype=torch.bfloat16)
    own = {"max_batch_size": 32, "max_total_tokens": 512, "cache_dir": str(tmp_path)}
    wide = load(model, **own)
    narrow = load(model, **own, kv_cache_dtype=kv_cache_dtype, skip_self_check=False)
    assert (narrow.limits.num_blocks + 1) // 2 == wide.limits.num_blocks + 1
    assert {cache.itemsize for cache in narrow._executor._graph.store.caches.values()} == {1}
    request = Request(*random_prompts([90]), 1, ignore_eos=True)
    [[one]], [[other]] = (generate(engine, [request]) for engine in (wide, narrow))
    assert 0 < abs(one.logprob - other.logprob) < 0.05


def test_the_check_before_ready_goes_through_the_graphs_sampler_and_block_tables(
    tiny_model, tmp_path, monkeypatch
):
    settings = {"skip_self_check": False, "cache_dir": str(tmp_path)}
    load(tiny_model, **settings)

    packed, update = Graph.packed, BlockTables.update

    def halfway(self, bucket, layout, table=None):
        own = None if table is None else table.copy()
        if own is not None:
            own[own[:, FRACTION] >= 0, FRACTION] = 0.5
        return packed(self, bucket, layout, own)

    with monkeypatch.context() as patch:
        # Only in the model's graphs, which draw for the one probe that has no filter.
        patch.setattr(Graph, "packed", halfway)
        with pytest.raises(Refusal, match="the sampler is wrong: probe 3 alone"):
            load(tiny_model, **settings)

    def sorted_tables(self, spans):
        own = [structs.replace(s, tables=[*map(sorted, s.tables)], key=0) for s in spans]
        return update(self, Spans.of(own))

    monkeypatch.setattr(BlockTables, "update", sorted_tables)
    with pytest.raises(Refusal, match="scattered blocks"):
        load(tiny_model, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), SAMPLER_FAULTS)
def test_a_wrong_sampler_in_the_graphs_blocks_readiness(tiny_model, tmp_path, fault, message):
    with fault(Candidates), pytest.raises(Refusal, match=f"sampler is wrong: {message}|likeliest"):
        load(tiny_model, skip_self_check=False, cache_dir=str(tmp_path))
