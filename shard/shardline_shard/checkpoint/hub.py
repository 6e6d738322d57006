"""Turn a model id into a folder: one on this machine, or a Hub repository by way of the cache."""

import glob
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, cast

from huggingface_hub import (
    HfApi,
    HfFileSystem,
    constants,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]

from shardline_shard.checkpoint.folder import Folder, user_path
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.config import ShardConfig
from shardline_shard.errors import Refusal

log = logging.getLogger(__name__)

SMALL_FILES = (
    "config.json adapter_config.json generation_config.json quantize_config.json quant_config.json "
    "model.safetensors.index.json pytorch_model.bin.index.json chat_template.jinja "
    "chat_template.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json"
).split()
PROGRESS_INTERVAL_S = 2
HUB_TIMEOUT_S = 10
HEADER_BLOCK_BYTES = 2**16


def locate(
    model_id: str,
    revision: str | None,
    config: ShardConfig,
    record: Record,
    *,
    download: bool,
    is_adapter: bool = False,
) -> Folder:
    """Without `download`, the headers of weight files that are not cached are read from the Hub."""
    if (path := user_path(model_id)).is_dir():
        if revision not in (None, "main"):
            flag = "--lora-adapters" if is_adapter else "--revision"
            record.note("warning", f"revision {revision} has nothing to do in a folder", flag)
        return Folder(path)
    if path.exists():
        file = "adapter_config.json" if is_adapter else "config.json"
        raise Refusal(f"{path} is a file. Give the folder that holds {file}.")
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise Refusal(f"{model_id} is neither a folder nor a Hub id such as owner/name.") from None

    disable_progress_bars()
    # TGI's images set this, and huggingface_hub before 1.0 then insists on the package.
    if getattr(constants, "HF_HUB_ENABLE_HF_TRANSFER", False) and not find_spec("hf_transfer"):
        vars(constants)["HF_HUB_ENABLE_HF_TRANSFER"] = False
    cache = _choose_cache(model_id, revision, config, record)
    cached = _cached_snapshot(model_id, revision, cache)
    if constants.HF_HUB_OFFLINE:
        if cached is None:
            raise Refusal(
                f"{model_id} is not a folder, is not in the cache, and HF_HUB_OFFLINE is set."
            )
        return cached
    if not _is_writable(cache):
        if cached:
            return cached
        scratch = Path(tempfile.gettempdir()) / f"shardline-hub-{os.getuid()}"
        record.note("repair", f"the cache is read-only, so downloads go to {scratch}", cache)
        scratch.mkdir(mode=0o700, exist_ok=True)
        if scratch.stat().st_uid != os.getuid():
            raise Refusal(
                f"{cache} is read-only. Set --huggingface-hub-cache to a writable folder."
            )
        cache = scratch
    try:
        return Repository(model_id, revision, config, cache, download)
    except Exception as error:  # the client raises its HTTP library's errors, which vary by version
        if cached is None:
            raise _refusal(model_id, revision, error) from None
        record.note(
            "warning", f"using the cached copy. {_refusal(model_id, revision, error)}", cache
        )
        return cached


class Repository(Folder):
    def __init__(
        self, model_id: str, revision: str | None, config: ShardConfig, cache: Path, download: bool
    ) -> None:
        self._id, self._token, self._cache = model_id, config.hub_token, cache
        self._download_weights = download
        info = HfApi(token=self._token).model_info(
            model_id, revision=revision, timeout=HUB_TIMEOUT_S
        )
        self.names = {file.rfilename for file in info.siblings or ()}
        wanted = SMALL_FILES + ["*.py"] * config.trust_remote_code
        if "tokenizer.json" not in self.names:
            wanted += ["*.model", "*.tiktoken", "vocab.json", "merges.txt", "tekken.json"]
        self.path = self._download(revision, wanted)
        self.sha, self.pipeline_tag = self.path.name, info.pipeline_tag

    def __str__(self) -> str:
        return self._id

    def fetch(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.path / name).exists()]
        if missing and self._download_weights:
            log.info("Downloading %s", some(missing))
            with self._explained(), _progress(self.path.parents[1] / "blobs"):
                self._download(self.sha, [*map(glob.escape, missing)])

    def open(self, name: str) -> IO[bytes]:
        if (self.path / name).exists():
            return super().open(name)
        with self._explained():
            system, path = HfFileSystem(token=self._token), f"{self._id}@{self.sha}/{name}"
            return cast(IO[bytes], system.open(path, block_size=HEADER_BLOCK_BYTES))

    def _download(self, revision: str | None, patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                self._id,
                revision=revision,
                allow_patterns=patterns,
                token=self._token,
                cache_dir=self._cache,
            )
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _refusal(self._id, self.sha, error) from None


def _choose_cache(model_id: str, revision: str | None, config: ShardConfig, record: Record) -> Path:
    """TGI's older images keep models in /data, and its newer ones in /data/hub."""
    usual = user_path(config.huggingface_hub_cache or constants.HF_HUB_CACHE)
    if usual.exists() and not usual.is_dir():
        raise Refusal(
            f"The Hub's cache, {usual}, is a file. Give --huggingface-hub-cache a folder."
        )
    other = usual.parent if usual.name == "hub" else usual / "hub"
    repository = "models--" + model_id.replace("/", "--")
    if not os.access(other / repository, os.R_OK):
        return usual

    def worth(cache: Path) -> tuple[bool, int]:
        """Another revision counts too, since it may share its large files with this one."""
        snapshot = _cached_snapshot(model_id, revision, cache)
        names = snapshot.names if snapshot else ()
        has_weights = any(name.endswith((".safetensors", ".bin")) for name in names)
        return has_weights, _size(cache / repository / "blobs") * _is_writable(cache)

    if worth(other) <= worth(usual):
        return usual
    record.note("repair", f"{model_id} is cached in {other}, which is used for it", usual)
    return other


def _is_writable(path: Path) -> bool:
    return os.access(next(p for p in (path, *path.absolute().parents) if p.exists()), os.W_OK)


def _size(blobs: Path) -> int:
    total = 0
    for blob in blobs.glob("*"):
        with suppress(FileNotFoundError):  # renamed as it completed
            total += blob.stat().st_size
    return total


def _cached_snapshot(model_id: str, revision: str | None, cache: Path) -> Folder | None:
    for name in ("config.json", "adapter_config.json"):
        if isinstance(path := try_to_load_from_cache(model_id, name, cache, revision), str):
            folder = Folder(Path(path).parent)
            folder.sha = folder.path.name
            return folder
    return None


def _refusal(model_id: str, revision: str | None, error: Exception) -> Refusal:
    if isinstance(error, GatedRepoError):
        why = "is gated. Accept its terms on the Hub, and set HF_TOKEN to a token of that account."
    elif isinstance(error, RepositoryNotFoundError):
        why = (
            "is not a folder, and the Hub has no such model. Check the spelling; for a private "
            "model, set HF_TOKEN to a token that can read it."
        )
    elif isinstance(error, RevisionNotFoundError):
        why = f"has no revision {revision!r}. Check its branches and tags on the Hub."
    else:
        cause = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
        why = (
            f"could not be fetched from the Hub ({cause}). Check the name, HF_TOKEN, the network "
            "and the cache's free space."
        )
    return Refusal(f"{model_id} {why}")


@contextmanager
def _progress(blobs: Path) -> Iterator[None]:
    """Log how the cache grows. Unlike a progress bar, this reads well in a container's log."""

    def report() -> None:
        megabytes = (_size(blobs) - before) / 1e6
        log.info("Downloaded %.0f MB (%.1f MB/s)", megabytes, megabytes / (time.time() - start))

    def watch() -> None:
        while not done.wait(PROGRESS_INTERVAL_S):
            report()

    before, start, done = _size(blobs), time.time(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
        report()
    finally:
        done.set()
