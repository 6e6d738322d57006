"""An optimum-neuron export: where its weights are, and the settings that it was made with."""

import logging
from typing import IO, Any

import msgspec

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.fields import Count, convert, stated
from shardline_shard.checkpoint.folder import Folder
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.weight_files import has_weights

log = logging.getLogger(__name__)

OWN_FILE = "neuron_config.json"  # earlier versions wrote a "neuron" table into config.json
WEIGHTS_FOLDER = "checkpoint"
NEWER_NAMES = {
    "tp_degree": "num_cores",
    "torch_dtype": "auto_cast_type",
    "neuronxcc_version": "compiler_version",
}
SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
SHORT_DTYPES |= {"f32": "float32", "f16": "float16"}
SOURCE = "the optimum-neuron export"


class Export(msgspec.Struct, frozen=True):
    """With no fields set, it stands for a model that is no export."""

    batch_size: Count | None = None
    sequence_length: Count | None = None
    num_cores: Count | None = None
    auto_cast_type: str = ""
    compiler_version: str = "of an unknown version"
    checkpoint_id: str | None = None
    checkpoint_revision: str | None = None

    def __bool__(self) -> bool:
        return self != Export()

    def defaults(self, config: ShardConfig, context_length: int) -> dict[str, Any]:
        """For the settings that were not given, unless one that was given rules them out."""
        length = min(self.sequence_length or 0, context_length)
        most = config.max_batch_total_tokens or length
        values = {
            "max_batch_size": self.batch_size,
            "max_total_tokens": length * ((config.max_input_tokens or 1) < length <= most),
            "dtype": dtype_named(self.auto_cast_type),
        }
        return {name: v for name, v in values.items() if v and getattr(config, name) is None}


def dtype_named(text: object) -> str | None:
    name = str(text).removeprefix("torch.")
    return name if name in SHORT_DTYPES.values() else SHORT_DTYPES.get(name)


def read_export(folder: Folder) -> Export:
    if OWN_FILE in folder.names:
        folder.fetch([OWN_FILE])
        file, table = folder.path / OWN_FILE, folder.read_json(OWN_FILE)
    else:
        file, table = folder.path / "config.json", folder.read_json("config.json").get("neuron", {})
    fields = stated(convert(table or {}, dict[str, Any], file))
    return convert({NEWER_NAMES.get(key, key): v for key, v in fields.items()}, Export, file)


def announce(export: Export, config: ShardConfig, record: Record) -> str:
    """Note what becomes of the export's compiled graphs, and return that."""
    if config.kind.static_shapes:
        news = (
            f"its graphs (neuronx-cc {export.compiler_version}) hold optimum-neuron's model code, "
            "which Shardline cannot run, so it must compile again unless --cache-dir has its own"
        )
    else:
        news = "its graphs are for Neuron and are not used; this device has nothing to compile"
    record.note("export", news, SOURCE)
    return record[-1].value


def find_weights(
    export: Export, folder: Folder, config: ShardConfig, record: Record, *, download: bool
) -> Folder:
    news = announce(export, config, record)
    if download:  # the record is logged only once the weights are here, which can take an hour
        log.info("This is an optimum-neuron export: %s.", news)
    if has_weights(folder):
        return folder
    inner = _Subfolder(folder, WEIGHTS_FOLDER)
    if has_weights(inner) and not (inner.path / "pytorch_model.bin").is_dir():
        inner.fetch([name for name in inner.names if name.endswith(("config.json", "index.json"))])
        return inner
    lacks = f"{folder} is an optimum-neuron export with no whole weights in {WEIGHTS_FOLDER}/"
    remedy = "Give the model that it was exported from."
    if not export.checkpoint_id:
        raise Refusal(f"{lacks}, and no checkpoint_id. {remedy}")
    try:
        base = locate(
            export.checkpoint_id, export.checkpoint_revision, config, record, download=download
        )
    except Refusal as refusal:
        raise Refusal(f"{lacks}, so it needs its checkpoint_id. {refusal} {remedy}") from None
    record.note("base model", export.checkpoint_id + f" at {base.sha}" * bool(base.sha), SOURCE)
    return base


def take_defaults(
    export: Export, config: ShardConfig, context_length: int, record: Record
) -> dict[str, Any]:
    """`Export.defaults`, noted in the record."""
    if defaults := export.defaults(config, context_length):
        flags = (f"--{name.replace('_', '-')} {value}" for name, value in defaults.items())
        record.note("defaults", " ".join(flags), SOURCE)
    return defaults


class _Subfolder(Folder):
    """Of a folder on this machine, or of a Hub repository, which lists its files by their paths."""

    def __init__(self, parent: Folder, name: str) -> None:
        self._parent, self._prefix = parent, f"{name}/"
        self.path = parent.path / name
        self.names = {
            n.removeprefix(self._prefix) for n in parent.names if n.startswith(self._prefix)
        }
        if self.path.is_dir():
            self.names |= Folder(self.path).names

    def fetch(self, names: list[str]) -> None:
        self._parent.fetch([self._prefix + name for name in names])

    def open(self, name: str) -> IO[bytes]:
        return self._parent.open(self._prefix + name)
