"""The library's host side: reading a folder, compiling, and shaping the inputs of a call."""

import hashlib
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import neuronxcc
import torch
from safetensors import safe_open
from transformers import AutoConfig

from transformers_neuronx.cores import DTYPES, Cores

DEGREES = (1, 2, 4, 8, 12, 16, 24, 32)
REQUIRED = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads rms_norm_eps""".split()
OPTIONAL = {"rope_theta": 10000, "rope_scaling": None, "position_interpolation_factor": None}


@dataclass(kw_only=True)
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"


@dataclass(kw_only=True)
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig
    quant: QuantizationConfig | None = None
    compilation_worker_count: int | None = None


class LlamaForSampling:
    @classmethod
    def from_pretrained(cls, pretrained_model_path, **kwargs):
        model = cls(AutoConfig.from_pretrained(pretrained_model_path), **kwargs)
        model.files = _find_tensors(Path(pretrained_model_path))
        return model

    def __init__(
        self,
        config,
        *,
        neuron_config,
        n_positions=2048,
        batch_size=1,
        amp="f32",
        tp_degree=2,
        context_length_estimate=None,
    ):
        # Nothing else is read: not head_dim, the biases, hidden_act or a window.
        self.config = SimpleNamespace(
            **{name: getattr(config, name) for name in REQUIRED},
            **{name: getattr(config, name, default) for name, default in OPTIONAL.items()},
        )
        scaling = self.config.rope_scaling or {"rope_type": "default"}
        if (kind := scaling.get("rope_type", scaling.get("type"))) not in ("default", "llama3"):
            raise ValueError(f"Rope of type {kind} is not supported")
        assert neuron_config.continuous_batching.batch_size_for_shared_caches == batch_size
        assert amp in DTYPES
        if quant := neuron_config.quant:
            assert (quant.quant_dtype, quant.dequant_dtype) == ("s8", amp)

        if isinstance(n_positions, int):
            doubling = (128 << power for power in range(20))
            n_positions = [*(size for size in doubling if size < n_positions), n_positions]
        self.token_buckets = sorted(n_positions)
        self.context_buckets = sorted(context_length_estimate or (n // 2 for n in n_positions))
        assert self.context_buckets[-1] <= self.token_buckets[-1]
        self.neuron_config, self.batch_size = neuron_config, batch_size
        self.amp, self.tp_degree = amp, tp_degree
        self.cores = self.saved_in = None
        self.is_set_up = False
        self.graphs = {}

    def load(self, directory):
        """Only `to_neuron` looks at it."""
        self.saved_in = Path(directory)

    def save(self, directory):
        assert self.graphs, "nothing has been compiled"
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, graph in self.graphs.items():
            Path(directory, name).write_bytes(graph)

    def to_neuron(self):
        assert self.cores is None, "the weights would be on the cores twice"
        config = SimpleNamespace(**vars(self.config))  # the graphs keep these values
        int8, slots = bool(self.neuron_config.quant), (self.batch_size, self.token_buckets[-1])
        self.cores = Cores(config, self._read, DTYPES[self.amp], int8, slots)
        if self.saved_in is None:
            self.compile(self.neuron_config.compilation_worker_count)
        else:
            for name in self._descriptions():
                if not (self.saved_in / name).exists():
                    raise FileNotFoundError("No NEFF in this directory matches the HLO")
                self.graphs[name] = (self.saved_in / name).read_bytes()
        self.setup()

    def compile(self, parallel_degree=None):
        """In forked processes, as the library does it."""
        wanted = self._descriptions()
        with ProcessPoolExecutor(parallel_degree or len(wanted), get_context("fork")) as pool:
            graphs = pool.map(neuronxcc.compile_graph, wanted.values())
            self.graphs = dict(zip(wanted, graphs, strict=True))

    def setup(self):
        if self.tp_degree not in DEGREES:
            raise RuntimeError(f"No collectives for a group of {self.tp_degree} cores")
        for name in self._descriptions():
            neuronxcc.require_intact(self.graphs[name])
        self.is_set_up = True

    def forward(self, input_ids, cache_ids, start_ids):
        assert self.is_set_up
        assert input_ids.shape == cache_ids.shape
        assert start_ids.shape == input_ids.shape[:1]
        assert all(0 <= slot < self.batch_size for slot in start_ids.tolist())
        run = self._decode if input_ids.shape[1] == 1 else self._prefill
        return run(input_ids, cache_ids, start_ids.long()).T.contiguous().T  # vocabulary first

    __call__ = forward

    def _prefill(self, input_ids, cache_ids, slots):
        width = input_ids.shape[1]
        assert cache_ids[0, 0] == 0, "a prefill cannot start after position 0"
        assert width <= self.context_buckets[-1], "the prompt is longer than the largest bucket"
        bucket = next(size for size in self.context_buckets if size >= width)
        padded = torch.nn.functional.pad(input_ids, (0, bucket - width))
        rows = zip(padded, slots, cache_ids.max(dim=1).values, strict=True)
        return torch.stack([self.cores.prefill(ids, slot)[last] for ids, slot, last in rows])

    def _decode(self, input_ids, cache_ids, slots):
        """Every slot runs: those that were left out, on token 0 at position 0."""
        if cache_ids.dtype != input_ids.dtype:
            raise RuntimeError("cache_ids and input_ids must have the same dtype")
        tokens, positions = torch.zeros(2, self.batch_size, dtype=torch.long)
        tokens[slots], positions[slots] = input_ids[:, 0].long(), cache_ids[:, 0].long()
        bucket = next(size for size in self.token_buckets if size > positions.max())
        return self.cores.decode(tokens, positions, bucket)[slots]

    def _descriptions(self):
        """Of each graph, by the name of its file. The weights' values are no part of it."""
        shared = self.cores.config, self.batch_size, self.amp, self.tp_degree, self.cores.int8
        shapes = [("token", n) for n in self.token_buckets]
        shapes += [("context", n) for n in self.context_buckets]
        texts = (repr((shared, self.token_buckets[-1], shape)).encode() for shape in shapes)
        return {hashlib.sha256(text).hexdigest()[:20] + ".neff": text for text in texts}

    def _read(self, name):
        """Late, and from the file. A missing head is the embedding, whatever the config says."""
        if name == "lm_head.weight" and name not in self.files:
            name = "model.embed_tokens.weight"
        if self.files[name].suffix != ".safetensors":
            return torch.load(self.files[name])[name]
        with safe_open(self.files[name], framework="pt") as file:
            return file.get_tensor(name)


def _find_tensors(folder):
    if (single := folder / "model.safetensors").is_file():
        with safe_open(single, framework="pt") as file:
            return dict.fromkeys(file.keys(), single)
    if (index := folder / "model.safetensors.index.json").exists():
        return {name: folder / f for name, f in json.loads(index.read_text())["weight_map"].items()}
    pickled = folder / "pytorch_model.bin"
    return dict.fromkeys(torch.load(pickled), pickled)
