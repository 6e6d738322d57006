"""What sets each kind of device apart, as far as that is known without importing its library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    module: str  # under `executors`; its `load` takes a Loading and returns a Device
    one_process: bool = False  # the vendor's runtime drives all of a shard's devices from it
    static_shapes: bool = False

    @property
    def default_batch_size(self) -> int:
        """A static shape costs compile time and memory whether or not it is used."""
        return 16 if self.static_shapes else 256


KINDS = {
    "cpu": Kind("cpu"),
    "cuda": Kind("gpu.load"),
    "xpu": Kind("gpu.load"),
    "tpu": Kind("static.xla", one_process=True, static_shapes=True),
    "xla": Kind("static.xla", one_process=True, static_shapes=True),
    "neuron": Kind("static.neuron", static_shapes=True),
    "neuron-legacy": Kind("legacy.load", one_process=True, static_shapes=True),
}

STATIC_BLOCK_SIZE = 64
# Of what the weights leave free on an accelerator. The rest is for activations and the runtime.
KV_SHARE_OF_DEVICE_MEMORY = 0.8
