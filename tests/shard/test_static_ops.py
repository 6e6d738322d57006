"""The static ops that keep a state or choose experts, against the plain ones."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardline_shard.base.plan import Span
from shardline_shard.ops import plain
from shardline_shard.ops.interface import Activation, DeltaHeads, Routing
from shardline_shard.ops.spans import Spans
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.step import Layout, Step
from shardline_shard.ops.static.store import Store

HEADS, CHANNELS, SPARE = DeltaHeads(1, 2, 8, 4), 24, 6
SHAPES = (3, CHANNELS), (2, 8, 4)
PLAIN = plain.PlainOps(torch.float32)


def static_ops(num_devices=1, quantise=False):
    store = Store(lambda values, axis: values)
    return store, StaticOps(store, torch.float32, num_devices, quantise, 0)


def span(count, start, source, target, num_drafted=0):
    return Span([0] * count, start, [], 0, 0, "", (source, target), num_drafted)


def ordinary(count):
    torch.manual_seed(count)
    return SimpleNamespace(
        x=torch.randn(count, CHANNELS),
        gates=torch.randn(count, 4),
        taps=torch.randn(CHANNELS, 4),
        rates=(torch.tensor([-3.0, -1.0]), torch.randn(2)),
        states=[torch.randn(SPARE + 1, *shape) for shape in SHAPES],
    )


def mix(ops, given, vectors, states, step, count):
    qkv = ops.convolve(given.x[:count], vectors[0], Activation.SILU, states[0], step)
    return ops.delta_rule(qkv, given.gates[:count], HEADS, vectors[1:], states[1], step)


def assert_as_plain(given, plan, rows):
    """`rows` are the plan's spans as a graph takes them. What `given` has beyond is padding."""
    store, ops = static_ops()
    vectors, count = [given.taps, *given.rates], sum(len(each.token_ids) for each in plan)
    handles, regions = [*map(ops.vector, vectors)], [ops.slots(s, SPARE + 1) for s in SHAPES]
    ops.allocate()
    spans = Spans.of(rows)
    size = 1 if spans.is_decoding else 32
    layout = Layout(spans, len(given.x) // size + len(rows) * (size > 1), size)
    order = layout.spread(np.arange(count), -1)  # padding has the last of what is given
    spread = SimpleNamespace(x=given.x[order], gates=given.gates[order])
    last, slots = map(torch.from_numpy, (layout.last, layout.chains(SPARE)))
    with store.binding(vectors, given.states):
        step = Step(torch.zeros(len(last), size), last, None, slots, [], None)
        ours = [mix(ops, spread, handles, regions, step, None)[order >= 0]]
        ours += [store[region.pool][:SPARE] for region in regions]
    out = mix(PLAIN, given, vectors, given.states, PLAIN.step(plan, None), count)
    for own, other in zip(ours, [out, *(each[:SPARE] for each in given.states)], strict=True):
        # A fault spoils a whole head here, and in the plain ops maybe only one of its columns.
        own, other = (each.view(len(each), 2, -1) for each in (own, other))
        is_sound = other.isfinite().all(2)
        assert torch.equal(own.isfinite().all(2), is_sound)
        torch.testing.assert_close(own[is_sound], other[is_sound], atol=2e-5, rtol=2e-5)
    return ours


def nearly_equal_keys(given):
    given.x[:, 8:16] = 1 + 1e-3 * given.x[:, 8:16]
    given.gates[:, :2] = 20
    no_decay(given)


def no_decay(given):
    given.rates[0].fill_(-20)


def fast_decay(given):
    given.rates[0].fill_(8)


def sudden_decay(given):
    given.gates[5::23, 2:] = 1e7


def strong_gates(given):
    given.gates *= 40


@pytest.mark.parametrize(
    "change", [nearly_equal_keys, no_decay, fast_decay, sudden_decay, strong_gates]
)
def test_the_chunked_form_gives_what_a_loop_over_tokens_gives(change):
    change(given := ordinary(200))
    assert_as_plain(given, plan := [span(150, 9, 0, 1)], plan)
    change(given := ordinary(70))
    rows = [span(1, 9 + at, min(at, 1), 1) for at in range(67)]
    assert_as_plain(given, [span(67, 9, 0, 1)], rows)


@pytest.mark.parametrize(("count", "start"), [(2, 0), (2, 5), (64, 0), (65, 5)])
def test_nothing_in_padding_or_in_a_reused_slot_reaches_a_prompt(count, start):
    given = ordinary(130)
    given.x[count:], given.gates[count:] = torch.nan, torch.inf
    for state in given.states:
        state[bool(start) :] = torch.nan
    out, *states = assert_as_plain(given, plan := [span(count, start, 0, 1)], plan)
    assert all(each.isfinite().all() for each in (out, states[0][1], states[1][1]))


@pytest.mark.parametrize("fault", [None, 40])
def test_prompts_that_share_a_graph_keep_their_states_apart(fault):
    given = ordinary(140)
    given.x[fault or 139] = torch.nan
    plan = [span(33, 4, 0, 1), span(64, 0, 2, 2), span(2, 9, 0, 3), span(32, 9, 4, 4)]
    out, *_ = assert_as_plain(given, plan, plan)
    assert out[:40].isfinite().all()
    assert out[97:].isfinite().all()


@pytest.mark.parametrize("where", ["x", "gates"])
def test_a_fault_in_a_prompt_spares_the_tokens_before_it(where):
    given = ordinary(130)
    getattr(given, where)[70] = torch.nan
    out, *_ = assert_as_plain(given, plan := [span(129, 0, 0, 0)], plan)
    assert out.isfinite().all(1).tolist() == [True] * 70 + [False] * 59


@pytest.mark.parametrize("fault", [None, "x", "gates", "history", "memory", "draft"])
def test_rows_chain_within_a_sequence_and_neither_drafts_nor_faults_leave_it(fault):
    given = ordinary(13)
    given.x[11:] = given.states[0][4:] = given.states[1][4:] = torch.nan
    places = {"x": given.x[2], "gates": given.gates[2], "draft": given.x[6]}
    places |= {"history": given.states[0][1], "memory": given.states[1][1], None: torch.zeros(1)}
    places[fault].fill_(torch.nan)
    plan = [span(1, 7, 0, 0), span(7, 3, 1, 2, 2), span(2, 0, 4, 4), span(1, 2, 3, 5)]
    chain = [span(1, 3 + at, 2 if at else 1, 2, at > 4) for at in range(7)]
    out, *_ = assert_as_plain(
        given, plan, [plan[0], *chain, span(1, 0, 4, 4), span(1, 1, 4, 4), plan[3]]
    )
    assert out[[0, 8, 9, 10]].isfinite().all()


@pytest.mark.parametrize("window", [1, 2, 64, 65, 66, 200])
@pytest.mark.parametrize("count", [1, 2, 32])
def test_a_table_with_a_window_gathers_the_windows_blocks_and_no_others(window, count):
    most = 0
    for start in range(400):
        seen = sorted({p // 64 for p in range(max(0, start + 1 - window), start + count)})
        layout = Layout(Spans.of([Span([0] * count, start, [], 0, 0)]), 1, count)
        places, (blocks, *_) = layout.table(
            np.arange(100, 132)[None], np.array([0]), window, 32, -7
        )
        assert [block - 100 for block in blocks if block != -7] == seen
        assert places.tolist() == [6400 + p for p in range(start, start + count)]
        most = max(most, len(seen))
    assert len(blocks) == most


def experts(ops, x, scores, stacks, routing):
    chosen, weights = ops.route(scores, routing)
    inner = ops.activate(ops.grouped_linear(x, stacks[0], chosen), Activation.SILU, gated=True)
    return ops.weighted_sum(ops.grouped_linear(inner, stacks[1], chosen), weights)


@pytest.mark.parametrize(("num_tokens", "chosen"), [(1, 1), (2, 3), (4, 3), (9, 3), (3, 18)])
@pytest.mark.parametrize(
    ("num_devices", "quantise", "bias"), [(1, False, False), (2, True, False), (2, False, True)]
)
def test_experts_match_whether_gathered_or_all_computed(
    num_tokens, chosen, num_devices, quantise, bias
):
    torch.manual_seed(0)
    routing, x = Routing(18, chosen, renormalise=not bias), torch.randn(num_tokens, 70)
    scores = torch.randn(num_tokens, 18).round()  # with ties
    weights = [torch.randn(num_devices, 18 * o, i) / 4 for o, i in ((10, 70), (70, 5))]
    if quantise:  # on the grid of one scale for each row
        steps = [each.abs().amax(2, keepdim=True) / 127 for each in weights]
        weights = [(w / step).round() * step for w, step in zip(weights, steps, strict=True)]

    def through(ops, devices):
        own = [each[devices].flatten(0, 1) for each in weights]
        return [
            ops.matrix([w], w.shape, w[:, 0] if bias else None, stacked=18, in_layer=True)
            for w in own
        ]

    store, ops = static_ops(num_devices, quantise)
    stacks, reference = through(ops, slice(None)), PLAIN
    with store.binding(store.weights.values(), []):
        ours = experts(ops, x, scores, stacks, routing).view(num_devices, num_tokens, 70)
    for device, own in enumerate(ours):
        expected = experts(reference, x, scores, through(reference, [device]), routing)
        torch.testing.assert_close(own, expected)


def test_few_tokens_compute_only_their_experts_and_a_fault_stays_in_its_row():
    store, ops = static_ops()
    stacks = [ops.matrix([torch.ones(512 * o, 4)], (512 * o, 4), None, stacked=512) for o in (8, 4)]
    for num_tokens, computed in (16, 10), (64, 512):
        x, scores = torch.ones(num_tokens, 4), torch.randn(num_tokens, 512)
        x[0] = scores[0] = torch.nan
        with store.binding(store.weights.values(), []):
            out = experts(ops, x, scores, stacks, Routing(512, 10, renormalise=True))
            with FlopCounterMode(display=False) as counter:
                ops.grouped_linear(x, stacks[0], ops.route(scores, Routing(512, 10, True))[0])
        assert counter.get_total_flops() == 2 * num_tokens * computed * 8 * 4
        assert out.isnan().any(1).tolist() == [True] + [False] * (num_tokens - 1)
