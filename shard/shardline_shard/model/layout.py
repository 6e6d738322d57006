"""The one table of a model's weights: which stored tensors make each, and in what shape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardline_shard.model.spec import ModelSpec


@dataclass(frozen=True)
class Weight:
    """A matrix of [outputs, inputs] or, without `inputs`, a norm's vector."""

    parts: Mapping[str, int]  # the checkpoint modules that are stacked, and each one's outputs
    inputs: int | None = None
    has_bias: bool = False
    transposed: bool = False

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    def stored_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, outputs in self.parts.items():
            shape = (outputs,) if self.inputs is None else (outputs, self.inputs)
            yield f"{module}.weight", shape[::-1] if self.transposed else shape
            if self.has_bias:
                yield f"{module}.bias", (outputs,)


def weight_table(spec: ModelSpec) -> dict[str, Weight]:
    """Keyed by the decoder's names: "embedding", "3.qkv" and so on."""
    family, names, hidden = spec.family, spec.family.names, spec.hidden_size
    query, kv = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    mlp = [spec.mlp_size] * (2 if family.gated_mlp else 1)

    def norm(module: str) -> Weight:
        return Weight({module: hidden}, has_bias=family.layer_norm)

    def matrix(modules: list[str], outputs: list[int], inputs: int, has_bias: bool) -> Weight:
        if len(modules) == 1:  # stored already fused
            outputs = [sum(outputs)]
        return Weight(dict(zip(modules, outputs, strict=True)), inputs, has_bias, family.transposed)

    table = {"embedding": Weight({names.body + names.embedding: spec.vocab_size}, hidden)}
    if names.positions:
        table["positions"] = Weight({names.body + names.positions: spec.context_length}, hidden)
    for index in range(spec.num_layers):
        at = names.body + names.layer.format(index)
        qkv, mlp_in = [at + n for n in names.qkv], [at + n for n in names.mlp_in]
        layer = {
            "attention_norm": norm(at + names.attention_norm),
            "qkv": matrix(qkv, [query, kv, kv], hidden, spec.attention_bias),
            "attention_out": matrix(
                [at + names.attention_out], [hidden], query, spec.attention_bias
            ),
            "mlp_norm": norm(at + names.mlp_norm),
            "mlp_in": matrix(mlp_in, mlp, hidden, spec.mlp_bias),
            "mlp_out": matrix([at + names.mlp_out], [hidden], spec.mlp_size, spec.mlp_bias),
        }
        table |= {f"{index}.{role}": weight for role, weight in layer.items()}
    table["final_norm"] = norm(names.body + names.final_norm)
    if not spec.tied_head:
        table["head"] = Weight({names.head: spec.vocab_size}, hidden)
    return table
