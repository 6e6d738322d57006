"""The one table of a model's weights: which stored tensors make each, and what a rank holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardline_shard.base.tensor_parallel import WHOLE, Run, Share
from shardline_shard.model.spec import LayerSpec, ModelSpec

INT8_GROUP = 64  # inputs that share one float32 scale, as in the CPU kernels


def num_groups(inputs: int) -> int:
    return -(-inputs // INT8_GROUP)


@dataclass(frozen=True)
class Weight:
    """A matrix of [outputs, inputs] or, without `inputs`, a norm's vector."""

    modules: Mapping[str, int]  # of the checkpoint, and each one's outputs
    rows: tuple[tuple[str, Run], ...]  # the outputs that the rank stacks
    inputs: int | None = None
    columns: Run | None = None  # the rank's inputs, if the ranks each compute a part of every sum
    has_bias: bool = False
    transposed: bool = False
    delicate: bool = False  # small, and too sensitive to quantise

    @property
    def shape(self) -> tuple[int, int]:
        """Of the matrix that the rank holds."""
        inputs = self.columns.size if self.columns else self.inputs
        return sum(run.size for _, run in self.rows), inputs or 1

    def stored_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs in self.modules.items():
            shape = (outputs,) if self.inputs is None else (outputs, self.inputs)
            yield f"{module}.weight", shape[::-1] if self.transposed else shape
            if self.has_bias:
                yield f"{module}.bias", (outputs,)

    def loaded_bytes(self, value_bytes: int, int8: bool) -> int:
        """Vectors are always held in float32."""
        outputs, inputs = self.shape
        if self.inputs is None:
            row = 4
        elif int8 and not self.delicate:
            row = inputs + 4 * num_groups(inputs)
        else:
            row = inputs * value_bytes
        return outputs * (row + 4 * self.has_bias)


def weight_table(spec: ModelSpec, share: Share = WHOLE) -> dict[str, Weight]:
    """Keyed by the decoder's names: "embedding", "3.qkv", "3.0.mlp_in" and so on."""
    names, hidden = spec.family.names, spec.hidden_size

    def by_token(module: str) -> Weight:
        return Weight({module: spec.vocab_size}, ((module, share.of(spec.vocab_size)),), hidden)

    table = {"embedding": by_token(names.body + names.embedding)}
    if names.positions:
        table["positions"] = _copied(names.body + names.positions, spec.context_length, hidden)
    for index, layer in enumerate(spec.layers):
        weights = _layer_weights(spec, layer, share, names.body + names.layer.format(index))
        table |= {f"{index}.{role}": weight for role, weight in weights}
    table["final_norm"] = _copied(
        names.body + names.final_norm, hidden, bias=spec.family.layer_norm
    )
    if not spec.tied_head:
        table["head"] = by_token(names.head)
    return table


def _copied(module: str, outputs: int, inputs: int | None = None, *, bias: bool = False) -> Weight:
    """A small weight, which every rank holds whole."""
    rows = ((module, Run.whole(outputs)),)
    return Weight({module: outputs}, rows, inputs, has_bias=bias, delicate=True)


def _layer_weights(
    spec: ModelSpec, layer: LayerSpec, share: Share, at: str
) -> Iterator[tuple[str, Weight]]:
    family, names, hidden = spec.family, spec.family.names, spec.hidden_size
    attention, head_dim = layer.attention, layer.attention.head_dim

    def widening(modules: list[str], parts: list[tuple[int, Run]], bias: bool) -> Weight:
        """Each part is its stored outputs, and the rank's run of them."""
        if len(modules) == 1:  # stored already fused
            modules = modules * len(parts)
        outputs, rows = dict.fromkeys((at + module for module in modules), 0), []
        for module, (count, run) in zip(modules, parts, strict=True):
            rows.append((at + module, run.after(outputs[at + module])))
            outputs[at + module] += count
        return Weight(outputs, tuple(rows), hidden, None, bias, family.transposed)

    def narrowing(module: str, inputs: int, columns: Run, bias: bool) -> Weight:
        rows = ((at + module, Run.whole(hidden)),)
        return Weight({at + module: hidden}, rows, inputs, columns, bias, family.transposed)

    for role, module, width in (
        ("attention_norm", names.attention_norm, hidden),
        ("query_norm", names.query_norm, head_dim),
        ("key_norm", names.key_norm, head_dim),
        ("attention_out_norm", names.attention_out_norm, hidden),
        ("mlp_norm", names.mlp_norm, hidden),
        ("mlp_out_norm", names.mlp_out_norm, hidden),
    ):
        if module:
            yield role, _copied(at + module, width, bias=family.layer_norm)

    query_heads, kv_heads = share.heads(attention)
    query = attention.heads * head_dim, query_heads.times(head_dim)
    kv = attention.kv_heads * head_dim, kv_heads.times(head_dim)
    yield "qkv", widening([*names.qkv], [query, kv, kv], spec.qkv_bias)
    yield "attention_out", narrowing(names.attention_out, *query, spec.attention_out_bias)

    mlps = [names.mlp]
    if layer.experts:
        yield "router", _copied(at + names.router, layer.experts.count, hidden)
        mlps = [names.expert.format(index) for index in range(layer.experts.count)]
    inner = layer.mlp_size, share.of(layer.mlp_size)
    for index, mlp in enumerate(mlps):
        modules = [mlp + name for name in names.mlp_in]
        yield f"{index}.mlp_in", widening(modules, [inner] * (1 + family.gated_mlp), spec.mlp_bias)
        yield f"{index}.mlp_out", narrowing(mlp + names.mlp_out, *inner, spec.mlp_bias)
