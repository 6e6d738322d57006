"""The one table of a model's weights: which stored tensors make each, and in what shape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardline_shard.model.spec import LayerSpec, ModelSpec

INT8_GROUP = 64  # inputs that share one float32 scale, as in the CPU kernels


def num_groups(inputs: int) -> int:
    return -(-inputs // INT8_GROUP)


@dataclass(frozen=True)
class Weight:
    """A matrix of [outputs, inputs] or, without `inputs`, a norm's vector."""

    parts: Mapping[str, int]  # the checkpoint modules that are stacked, and each one's outputs
    inputs: int | None = None
    has_bias: bool = False
    transposed: bool = False
    delicate: bool = False  # small, and too sensitive to quantise

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    def stored_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs in self.parts.items():
            shape = (outputs,) if self.inputs is None else (outputs, self.inputs)
            yield f"{module}.weight", shape[::-1] if self.transposed else shape
            if self.has_bias:
                yield f"{module}.bias", (outputs,)

    def loaded_bytes(self, value_bytes: int, int8: bool) -> int:
        """Vectors are always held in float32."""
        if self.inputs is None:
            row = 4
        elif int8 and not self.delicate:
            row = self.inputs + 4 * num_groups(self.inputs)
        else:
            row = self.inputs * value_bytes
        return self.outputs * (row + 4 * self.has_bias)


def weight_table(spec: ModelSpec) -> dict[str, Weight]:
    """Keyed by the decoder's names: "embedding", "3.qkv", "3.0.mlp_in" and so on."""
    names, hidden = spec.family.names, spec.hidden_size
    table = {"embedding": Weight({names.body + names.embedding: spec.vocab_size}, hidden)}
    if names.positions:
        positions = {names.body + names.positions: spec.context_length}
        table["positions"] = Weight(positions, hidden, delicate=True)
    for index, layer in enumerate(spec.layers):
        weights = _layer_weights(spec, layer, names.body + names.layer.format(index))
        table |= {f"{index}.{role}": weight for role, weight in weights}
    final_norm = {names.body + names.final_norm: hidden}
    table["final_norm"] = Weight(final_norm, has_bias=spec.family.layer_norm)
    if not spec.tied_head:
        table["head"] = Weight({names.head: spec.vocab_size}, hidden)
    return table


def _layer_weights(spec: ModelSpec, layer: LayerSpec, at: str) -> Iterator[tuple[str, Weight]]:
    family, names, hidden = spec.family, spec.family.names, spec.hidden_size
    head_dim = layer.attention.head_dim
    query, kv = layer.attention.heads * head_dim, layer.attention.kv_heads * head_dim

    def matrix(modules: list[str], outputs: list[int], inputs: int, has_bias: bool) -> Weight:
        if len(modules) == 1:  # stored already fused
            outputs = [sum(outputs)]
        parts = {at + module: count for module, count in zip(modules, outputs, strict=True)}
        return Weight(parts, inputs, has_bias, family.transposed)

    for role, module, width in (
        ("attention_norm", names.attention_norm, hidden),
        ("query_norm", names.query_norm, head_dim),
        ("key_norm", names.key_norm, head_dim),
        ("attention_out_norm", names.attention_out_norm, hidden),
        ("mlp_norm", names.mlp_norm, hidden),
        ("mlp_out_norm", names.mlp_out_norm, hidden),
    ):
        if module:
            yield role, Weight({at + module: width}, has_bias=family.layer_norm)
    yield "qkv", matrix([*names.qkv], [query, kv, kv], hidden, spec.qkv_bias)
    yield "attention_out", matrix([names.attention_out], [hidden], query, spec.attention_out_bias)

    mlps = [names.mlp]
    if layer.experts:
        yield "router", Weight({at + names.router: layer.experts.count}, hidden, delicate=True)
        mlps = [names.expert.format(index) for index in range(layer.experts.count)]
    widths = [layer.mlp_size] * (2 if family.gated_mlp else 1)
    for index, mlp in enumerate(mlps):
        modules = [mlp + name for name in names.mlp_in]
        yield f"{index}.mlp_in", matrix(modules, widths, hidden, spec.mlp_bias)
        yield f"{index}.mlp_out", matrix([mlp + names.mlp_out], [hidden], widths[0], spec.mlp_bias)
