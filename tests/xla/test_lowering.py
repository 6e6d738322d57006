"""The HLO that real torch-xla makes of our graphs, for the Neuron compiler and for a TPU's."""

import os
import pickle
import re
from collections import defaultdict
from importlib import import_module

import pytest
import torch

from shardline_shard.base.group import Group
from shardline_shard.base.states import Recurrent
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.executors.static import tracer
from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.executors.static.neuron import Collectives, NeuronRuntime
from shardline_shard.executors.static.xla import XlaRuntime
from tests.support import engines
from tests.support.models import FAMILIES, save_tiny
from tests.support.static import MANY_EXPERTS
from tests.xla.cases import broad

os.environ["XLA_ALWAYS_ALLREDUCE"] = tracer.tracer_environment()["XLA_ALWAYS_ALLREDUCE"]
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
UNMOVED = re.compile(r"dimensions=\{0,1(,2(,3)?)?\}")


class Built(BaseException):
    """Carries the graph and its buckets out of the loader."""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """A graph as a Neuron rank builds it, and as the tracer's process receives it."""

    def build(family="llama", num_ranks=1, shape=None, **settings):
        def prepare(runtime, graph, buckets):
            raise Built(pickle.loads(pickle.dumps(graph)), buckets)

        def start(runtime, *args):
            real_start(runtime, *args)
            runtime.shares = [share := Share(num_ranks - 1, num_ranks)]
            runtime.place = lambda values, axis: values
            runtime.collectives = lambda *own: (
                Collectives(share, *own) if num_ranks > 1 else Group()
            )

        real_start = XlaRuntime.__init__
        monkeypatch.setattr(XlaRuntime, "__init__", start)
        monkeypatch.setattr(XlaRuntime, "prepare", prepare)
        monkeypatch.setattr(XlaRuntime, "least_pool_bytes", NeuronRuntime.least_pool_bytes)
        limits = {"max_batch_size": 2, "max_total_tokens": 128, "cache_dir": str(tmp_path / "c")}
        model = save_tiny(tmp_path / "model", family, **shape or {})
        with pytest.raises(Built) as built:
            engines.load(model, device="xla", **limits | settings)
        return built.value.args

    return build


def lower(graph, bucket):
    """In the steps of torch-neuronx's tracer. Gives the context, the module and the inputs."""
    xla = import_module("torch_xla")
    xla.sync()
    module = tracer.Traceable(graph.of(bucket), bucket).to("xla")
    inputs = [each.to("xla") for each in graph.of(bucket).inputs(bucket)]
    context = xla._XLAC.lowering.LoweringContext()
    context.build(module(*inputs))
    return context, module, inputs


def hlo_of(context):
    computation = import_module("torch_xla.core.xla_builder").computation_from_module_proto
    return import_module("torch_xla")._XLAC._xla_computation_text(computation("g", context.hlo()))


def assert_state_is_updated_in_place(hlo, aliases):
    """Each cache goes through scatters alone to its aliased result. Gives how many in all.

    A scatter's operand is read only by gathers that the scatter itself must wait for, so it needs
    no copy. `aliases` gives each result's parameter.
    """
    made, users = {}, defaultdict(list)
    same = {}  # what torch-xla writes for a view that changes nothing
    for name, shape, opcode, rest in INSTRUCTION.findall(hlo[hlo.index("ENTRY") :]):
        operands = [same.get(each, each) for each in re.findall(r"%([\w.-]+)", rest)]
        is_view = opcode == "reshape" or (opcode == "transpose" and UNMOVED.search(rest))
        if is_view and made[operands[0]][0] == shape:
            same[name] = operands[0]
            continue
        made[name] = shape, opcode, operands, rest
        for operand in operands:
            users[operand].append(name)
    root, num_scatters = name, 0

    def needed_by(name):
        found, waiting = set(), [name]
        while waiting:
            waiting += (new := made.keys() & set(made[waiting.pop()][2]) - found)
            found |= new
        return found

    def readers_of(name):
        own = (readers_of(each) if made[each][1] == "reshape" else {each} for each in users[name])
        return set().union(*own)

    for result, number in aliases.items():
        name = made[root][2][result]
        assert {made[each][1] for each in readers_of(name)} <= {"gather", "tuple"}
        while made[name][1] == "scatter":
            source, num_scatters = made[name][2][0], num_scatters + 1
            others = readers_of(source) - {name}
            assert {made[each][1] for each in others} <= {"gather"}
            assert others <= needed_by(name)
            name = source
        assert (made[name][1], made[name][3].partition(")")[0]) == ("parameter", str(number))
    return num_scatters


def num_arrays(mixer):
    """That it writes in each step."""
    if isinstance(mixer.state, Recurrent):
        return len(mixer.state.shapes)
    return 2 - mixer.state.is_latent if mixer.stores else 0


# Beyond one for each block: norms that span the ranks' heads, and blocks that sum twice or never.
MORE_SUMS = {"olmo3": 2, "minimax_m2": 2, "nemotron_h": 1, "granitemoehybrid": 1}
BFLOAT16 = {"dtype": "bfloat16"}
CASES = [
    broad(family, 1 + index % 2 * 2, BFLOAT16, unless=family in ("gemma3_text", "gpt2"))
    for index, family in enumerate(FAMILIES)
]
CASES += [("llama", 24, {"dtype": "float32"}), ("llama", 2, {"dtype": "float16"})]
CASES += [broad("mixtral", 1, {"quantize": "int8"})]
CASES += [("llama", 2, BFLOAT16 | {"update_root": "/runs"})]
CASES += [("gpt_oss", 2, BFLOAT16 | {"quantize": "int4", "shape": {"intermediate_size": 64}})]
CASES += [("qwen3_5_moe_text", 2, BFLOAT16 | {"quantize": "int8", "shape": MANY_EXPERTS})]


@pytest.mark.parametrize(("family", "num_ranks", "settings"), CASES, ids=str)
def test_every_graph_keeps_the_neuron_compilers_rules(build, family, num_ranks, settings):
    graph, buckets = build(family, num_ranks, **settings)
    assert [bool(bucket.stage) for bucket in buckets] == [False] * 3 + [True] * 9
    for bucket in buckets if num_ranks == 24 else buckets[:3]:  # the sampler's are always alike
        context, module, inputs = lower(graph, bucket)
        hlo = hlo_of(context)
        assert not re.findall(r".*\b(?:f64|c64|c128)\[.*", hlo)
        assert not re.search(r" (sort|topk|while|copy|custom-call)\(", hlo)
        # torch-xla widens a scatter's indices to check their sign. The compiler narrows them.
        wide = set(re.findall(r"= [su]64\[[\d,]*\]\S* ([\w-]+)\(", hlo))
        assert wide <= {"constant", "convert", "broadcast"}
        # The compiler refuses these on integers, and a window that is dilated or has a tuple.
        kinds = re.findall(r"= (\S+).* (?:dot|scatter|all-reduce|reduce-window)\(", hlo)
        assert {re.match(r"\(?(\w+)", each)[1] for each in kinds} <= {"f32", "f16", "bf16"}
        assert not re.search(r"= \(.* reduce-window\(|_dilate=", hlo)
        if bucket.stage:
            continue
        mixers = [layer.mixer for layer in graph.spec.layers if layer.mixer]
        num_sums = 3 + sum(len([*layer.blocks]) for layer in graph.spec.layers)
        assert hlo.count(" all-reduce(") == (num_sums + MORE_SUMS.get(family, 0)) * (num_ranks > 1)

        sums = re.findall(r"= \((\w+)\[.* all-reduce\(", hlo)
        narrow = [
            each for each in sums if each == settings.get("dtype", "float32").replace("loat", "")
        ]
        assert len(sums) == hlo.count(" all-reduce(")
        assert len(narrow) >= (num_sums - 1) * (num_ranks > 1)  # all but the tokens' ids

        number_of = context.tensor_parameter_id
        aliases = {index: number_of(cache) for cache, index in module.aliases.items()}
        assert assert_state_is_updated_in_place(hlo, aliases) == sum(map(num_arrays, mixers))
        if len({mixer.state for mixer in mixers}) == 1:
            assert len(aliases) == sum(map(num_arrays, mixers))
        assert min(map(number_of, inputs)) >= 0  # the tracer would drop one that is not used
        named = set(map(number_of, [*inputs, *module.parameters()]))
        others = context.device_parameter_id_tensor_mapping().items()
        assert {each.ndim for number, each in others if number not in named} == {0}
    assert import_module("torch_xla.debug.metrics").executed_fallback_ops() == []


def test_a_prompt_has_no_loop_over_tokens_and_routing_none_over_experts(build):
    def shape(count):
        return Bucket(1, 1, 8) if count == 1 else Bucket(count // 32, 32, 8)

    def lowered(num_experts, *counts):
        graph, _ = build(
            "qwen3_5_moe_text", shape=MANY_EXPERTS | {"num_experts": num_experts}, max_batch_size=8
        )
        return {count: hlo_of(lower(graph, shape(count))[0]) for count in counts}

    few, many = lowered(64, 1, 256), lowered(512, 1, 128, 256)
    assert not any(" while(" in hlo for hlo in many.values())
    for count, hlo in few.items():
        assert len(INSTRUCTION.findall(hlo)) == len(INSTRUCTION.findall(many[count]))
    # Each further chunk of 32 tokens adds five products to the one recurrent layer.
    assert many[256].count(" dot(") - many[128].count(" dot(") == 4 * 5
    assert len(INSTRUCTION.findall(many[256])) - len(INSTRUCTION.findall(many[128])) < 4 * 96
    # One token gathers its two experts, and a prompt never holds every expert's output.
    assert re.search(r"= f32\[2,48,20\]\S* gather\(", many[1])
    assert not re.search(r"\[(512,256|256,512|131072),48\]", many[256])


def test_a_product_reads_int8_weights_with_nothing_between_but_a_conversion(build):
    graph, buckets = build(shape={"hidden_size": 192}, quantize="int8", dtype="bfloat16")
    for bucket in buckets[:3]:
        hlo = hlo_of(lower(graph, bucket)[0])
        found = INSTRUCTION.findall(hlo[hlo.index("ENTRY") :])
        carried = {name for name, shape, op, _ in found if op == "parameter" and "s8[" in shape}
        num_weights, readers = len(carried), []
        for name, _, opcode, rest in found:
            if carried & {*re.findall(r"%([\w.-]+)", rest)}:
                is_free = opcode in ("convert", "transpose", "reshape", "broadcast")
                carried.add(name) if is_free else readers.append(opcode)
        assert sorted(readers) == ["dot"] * (num_weights - 2) + ["gather", "multiply"]  # the ends'


def test_the_tracer_fetches_a_graphs_scalars_and_no_second_copy_of_its_weights(build, monkeypatch):
    graph, [bucket, *_] = build()
    context, module, _ = lower(graph, bucket)
    fetch = type(context).parameter_id_tensor_mapping
    monkeypatch.setattr(type(context), "parameter_id_tensor_mapping", fetch)  # to put it back
    whole = context.parameter_id_tensor_mapping()
    tracer.fetch_no_weights(graph)
    spared = context.parameter_id_tensor_mapping()

    def room(tensors):
        return sum(each.untyped_storage().nbytes() for each in tensors.values())

    assert room(whole) > sum(handle.nbytes for handle in graph.store.weights) > 100 * room(spared)
    assert whole.keys() == spared.keys()
    for mark, number in enumerate(map(context.tensor_parameter_id, module.caches)):
        whole[number] = whole[number] - mark  # which only tells the caches apart
    for number, values in whole.items():
        torch.testing.assert_close(spared[number], values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float32", "highest"), ("float16", "high"), ("bfloat16", None)]
)
def test_a_tpu_is_asked_for_products_in_the_whole_dtype(build, dtype, precision):
    graph, buckets = build("mixtral", dtype=dtype)
    for bucket in buckets[:3]:
        dots = re.findall(r"= (\w+)\[\S+ dot\((.*)", hlo_of(lower(graph, bucket)[0]))
        assert {kind for kind, _ in dots} == {dtype.replace("loat", "")}
        asked = {(re.findall(r"operand_precision=(\S+})", rest) or [None])[0] for _, rest in dots}
        assert asked == {precision and f"{{{precision},{precision}}}"}


def test_a_tpu_is_asked_for_float32_products_of_a_recurrent_state_whatever_the_dtype(build):
    graph, buckets = build("qwen3_5_moe_text", shape=MANY_EXPERTS, dtype="bfloat16")
    for bucket in buckets[:3]:
        dots = re.findall(r"= (\w+)\[\S+ dot\((.*)", hlo_of(lower(graph, bucket)[0]))
        assert {kind for kind, _ in dots} == {"bf16", "f32"}
        assert all("operand_precision={highest,highest}" in rest for _, rest in dots)
    assert {each.dtype for each in graph.store.caches if each.ndim > 2} == {torch.float32}
