"""What each kind of device can do, as far as that is known without importing its library."""

from collections.abc import Callable
from dataclasses import dataclass, replace

# Of what the weights leave free. The rest is for activations and the runtime, and on a host for the
# router and whatever else shares it.
KV_SHARE_OF_HOST_MEMORY = 0.5
KV_SHARE_OF_DEVICE_MEMORY = 0.8
STATIC_BLOCK_SIZE, STATIC_ROW_TOKENS = 64, 32


@dataclass(frozen=True)
class Capabilities:
    """The engine and the memory plan keep within these. A back end fills in what it learns."""

    chunks_prompts: bool = True
    reuses_prefixes: bool = True
    batch_invariant: bool = False
    checks_drafts: bool = True  # it can compute a position again, with another token
    # `run` returns once the device has begun, and its results wait for it as they are read. It can
    # begin on tokens that the step before has yet to choose.
    is_asynchronous: bool = False
    # From a sequence's prompt length and its length so far. KV is shared only within one variant,
    # and one whose variant changes is recomputed. Rope that scales with the length needs this.
    kv_variant: Callable[[int, int], int] = lambda prompt_length, length: 0
    # Each sequence has one block, its slot, and is given one row of logits a step. So a chunk
    # starts at 0 or has one token, and a prompt is scored token by token. A step writes to every
    # slot, so a sequence that has KV and sits the step out is in the plan too, as an empty chunk.
    fixed_slots: bool = False
    most_decode_rows: int = 2**31  # more cost another whole pass, so drafts stay within them
    prompt_row_tokens: int = 1  # a chunk of a prompt costs whole rows of so many

    module: str = "cpu"  # under `executors`; its `load` takes a Loading and returns a Device
    one_process: bool = False  # the vendor's runtime drives all of a shard's devices from it
    static_shapes: bool = False
    lora_rank: int = 0  # --update-root sets room aside for adapters of this rank, from the start
    codes: tuple[str, ...] = ("int4", "int8", "nf4", "fp4", "e2m1", "e4m3")  # that it holds packed
    has_float8: bool = False  # for KV

    block_size: int = 16
    value_lanes: int = 1  # each head's values are padded to a multiple of this
    num_spares: int = 0  # blocks, and slots, beyond the engine's: padding reads and writes there
    kv_share: float = KV_SHARE_OF_HOST_MEMORY
    scratch_bytes: int = 0  # for libraries and graphs; if there are any, a step's tensors count too
    default_batch_size: int = 256
    default_total_tokens: int = 2**31
    # Enough for a CPU's matrix products to reach full speed, and few enough that running streams
    # wait only a fraction of a second for a step of a small model.
    default_prefill_tokens: int = 256


_DEVICE = Capabilities(
    is_asynchronous=True,
    lora_rank=16,
    has_float8=True,
    num_spares=1,
    kv_share=KV_SHARE_OF_DEVICE_MEMORY,
)
_GPU = replace(_DEVICE, module="gpu.load", scratch_bytes=2**29, default_prefill_tokens=2048)
# A static shape costs compile time and memory whether or not it is used.
_XLA = replace(
    _DEVICE,
    module="static.xla",
    one_process=True,
    static_shapes=True,
    codes=("int4", "int8"),  # the others need a gather for each weight, or a type that it may lack
    block_size=STATIC_BLOCK_SIZE,
    prompt_row_tokens=STATIC_ROW_TOKENS,
    default_total_tokens=8192,
    default_prefill_tokens=512,
)


def with_own_cache(kind: Capabilities) -> Capabilities:
    """For another library's model, which takes each prompt whole. Blocks only count its memory."""
    return replace(
        kind,
        chunks_prompts=False,
        reuses_prefixes=False,
        checks_drafts=False,
        is_asynchronous=False,
        prompt_row_tokens=1,
        has_float8=False,
        num_spares=0,
        default_prefill_tokens=Capabilities.default_prefill_tokens,
    )


KINDS = {
    "cpu": Capabilities(),
    "cuda": _GPU,
    "xpu": _GPU,
    "tpu": _XLA,
    "xla": _XLA,
    "neuron": replace(_XLA, module="static.neuron", one_process=False, has_float8=False),
    "neuron-legacy": replace(
        with_own_cache(_XLA),
        module="legacy.load",
        fixed_slots=True,
        codes=(),
        default_batch_size=16,
    ),
}
