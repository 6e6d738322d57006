"""The Hub's cache on disk: which folder it is, what it holds, and what an offline start finds."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.folder import Folder, temporary_folder, user_path
from shardline_shard.checkpoint.record import Record
from shardline_shard.checkpoint.weight_files import read_stored

log = logging.getLogger(__name__)

WEIGHT_SUFFIXES = (".safetensors", ".bin")


def repository_name(model_id: str) -> str:
    return "models--" + model_id.replace("/", "--")


def choose_cache(model_id: str, revision: str | None, config: ShardConfig, record: Record) -> Path:
    """TGI's older images keep models in /data, and its newer ones in /data/hub."""
    usual = user_path(config.huggingface_hub_cache or constants.HF_HUB_CACHE)
    if usual.exists() and not usual.is_dir():
        raise Refusal(
            f"The Hub's cache, {usual}, is a file. Give --huggingface-hub-cache a folder."
        )
    other = usual.parent if usual.name == "hub" else usual / "hub"
    repository = repository_name(model_id)
    if not os.access(other / repository, os.R_OK):
        return usual

    def worth(cache: Path) -> tuple[bool, int]:
        """Another revision counts too, since it may share its large files with this one."""
        has_weights = holds_weights(cached_snapshot(model_id, revision, cache))
        return has_weights, blob_bytes(cache / repository / "blobs") * is_writable(cache)

    if worth(other) <= worth(usual):
        return usual
    record.note("repair", f"{model_id} is cached in {other}, which is used for it", usual)
    return other


def is_writable(path: Path) -> bool:
    return os.access(next(p for p in (path, *path.absolute().parents) if p.exists()), os.W_OK)


def blob_bytes(blobs: Path) -> int:
    total = 0
    for blob in blobs.glob("*"):
        with suppress(FileNotFoundError):  # renamed as it completed
            total += blob.stat().st_size
    return total


def cached_snapshot(model_id: str, revision: str | None, cache: Path) -> Folder | None:
    for name in ("config.json", "adapter_config.json"):
        if isinstance(path := try_to_load_from_cache(model_id, name, cache, revision), str):
            folder = Folder(Path(path).parent)
            folder.sha = folder.path.name
            return folder
    return None


def scratch_cache(cache: Path, record: Record) -> Path:
    """In place of one that is read-only."""
    with suppress(Refusal, OSError):
        scratch = temporary_folder() / f"shardline-hub-{os.getuid()}"
        scratch.mkdir(mode=0o700, exist_ok=True)
        if scratch.stat().st_uid == os.getuid():
            record.note("repair", f"the cache is read-only, so downloads go to {scratch}", cache)
            return scratch
    raise Refusal(
        f"{cache} is read-only, and no temporary folder can take its place. Set "
        "--huggingface-hub-cache or TMPDIR to a writable folder."
    )


def holds_weights(snapshot: Folder | None) -> bool:
    """Some, if not all."""
    return snapshot is not None and any(
        p.suffix in WEIGHT_SUFFIXES for p in snapshot.path.rglob("*")
    )


def is_whole(snapshot: Folder | None, config: ShardConfig) -> bool:
    """`check` leaves a snapshot without weights, and an interrupted start one with only some."""
    if snapshot is None:
        return False
    is_adapter = any(name.startswith("adapter_model.") for name in snapshot.names)
    if is_adapter or config.weights_cache_override or "neuron_config.json" in snapshot.names:
        return True
    try:
        if "neuron" not in snapshot.read_json("config.json"):  # an export's weights are elsewhere
            read_stored(snapshot, Record())
    except Refusal:
        return False
    return True


def point(revision: str, snapshot: Path) -> None:
    """Make this snapshot the one that the revision means when the Hub is not asked."""
    repository, sha = snapshot.parents[1], snapshot.name
    ref, draft = repository / "refs" / revision, repository / f".ref-{secrets.token_hex(4)}"
    try:
        if revision != sha and not (ref.exists() and ref.read_text() == sha):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(sha)
            draft.replace(ref)
    except OSError as error:
        log.warning("An offline start will not find %s: %s.", snapshot, error)
