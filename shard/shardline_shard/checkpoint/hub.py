"""Turn a model id into a folder: one on this machine, or a Hub repository by way of the cache."""

import fnmatch
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, cast

from huggingface_hub import HfApi, HfFileSystem, constants, hf_hub_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.folder import Folder, user_path
from shardline_shard.checkpoint.hub_cache import (
    blob_bytes,
    cached_snapshot,
    choose_cache,
    holds_weights,
    is_whole,
    is_writable,
    point,
    repository_name,
    scratch_cache,
)
from shardline_shard.checkpoint.partials import remove_abandoned
from shardline_shard.checkpoint.record import Record, some
from shardline_shard.checkpoint.retries import Unavailable, patiently

log = logging.getLogger(__name__)

SMALL_FILES = (
    "config.json adapter_config.json generation_config.json quantize_config.json quant_config.json "
    "model.safetensors.index.json pytorch_model.bin.index.json chat_template.jinja "
    "chat_template.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json hf_quant_config.json"
).split()
PROGRESS_INTERVAL_S = 2
HUB_TIMEOUT_S = 10
PARALLEL_DOWNLOADS = 8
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
    cache = choose_cache(model_id, revision, config, record)
    cached = cached_snapshot(model_id, revision, cache)
    if constants.HF_HUB_OFFLINE:
        if cached is None:
            raise Refusal(
                f"{model_id} is not a folder, is not in the cache, and HF_HUB_OFFLINE is set."
            )
        return cached
    if not is_writable(cache):
        if cached:
            return cached
        cache = scratch_cache(cache, record)
        cached = cached_snapshot(model_id, revision, cache)
    try:
        return Repository(model_id, revision, config, cache, cached, download)
    except Exception as error:  # the client raises its HTTP library's errors, which vary by version
        if cached is None or (download and not is_whole(cached, config)):
            raise _refusal(model_id, revision, error) from None
        record.note(
            "warning", f"using the cached copy. {_refusal(model_id, revision, error)}", cache
        )
        return cached


class Repository(Folder):
    """Files are fetched by commit. Given a branch, the client would point the cache at a new commit
    before it had the weights, and an offline start would no longer find the whole copy it has.
    """

    def __init__(
        self,
        model_id: str,
        revision: str | None,
        config: ShardConfig,
        cache: Path,
        cached: Folder | None,
        download: bool,
    ) -> None:
        self._id, self._token, self._cache = model_id, config.hub_token, cache.resolve()
        self._revision, self._download_weights = revision or "main", download
        self._root = self._cache / repository_name(model_id)
        api = HfApi(token=self._token)
        info = patiently(
            lambda: api.model_info(model_id, revision=revision, timeout=HUB_TIMEOUT_S),
            model_id,
            can_do_without=lambda: is_whole(cached, config),
        )
        if not (info.sha and info.sha.isalnum()):
            raise ValueError("its answer names no commit")
        self.sha, self.pipeline_tag = info.sha, info.pipeline_tag
        self.path = self._root / "snapshots" / info.sha
        self.names = {file.rfilename for file in info.siblings or ()}
        wanted = SMALL_FILES + ["*.py"] * config.trust_remote_code
        if "tokenizer.json" not in self.names:
            wanted += ["*.model", "*.tiktoken", "vocab.json", "merges.txt", "tekken.json"]
        if download:
            remove_abandoned(self._root)
        self._download([name for pattern in wanted for name in fnmatch.filter(self.names, pattern)])
        if cached is None or (download and not holds_weights(cached)):
            point(self._revision, self.path)

    def __str__(self) -> str:
        return self._id

    def fetch(self, names: list[str]) -> None:
        if not self._download_weights:
            return
        if missing := [name for name in names if not (self.path / name).exists()]:
            log.info("Downloading %s", some(missing))
            with self._explained(), _progress(self._root / "blobs"):
                self._download(missing)
            remove_abandoned(self._root)  # of a process that was downloading them too
        if any(not name.endswith(".json") for name in names):  # these are the weights
            point(self._revision, self.path)

    def open(self, name: str) -> IO[bytes]:
        if (self.path / name).exists():
            return super().open(name)

        def ask(call: Callable[[], Any]) -> Any:
            with self._explained():
                return patiently(call, name)

        system, path = HfFileSystem(token=self._token), f"{self._id}@{self.sha}/{name}"
        file = ask(lambda: system.open(path, block_size=HEADER_BLOCK_BYTES))
        # Each read is a call that may fail. The file's other ways to read all go through this one.
        read = file.read
        file.read = lambda size=-1: ask(partial(read, size))
        return cast(IO[bytes], file)

    def _download(self, names: list[str]) -> None:
        one = partial(
            hf_hub_download, self._id, revision=self.sha, token=self._token, cache_dir=self._cache
        )
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(pool.map(lambda name: patiently(partial(one, name), name), names))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _refusal(self._id, self.sha, error) from None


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
    elif isinstance(error, Unavailable):
        why = (
            f"could not be fetched. {error}. Try again later. With HF_TOKEN set, the Hub allows "
            "more requests."
        )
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
        megabytes = (blob_bytes(blobs) - before) / 1e6
        log.info("Downloaded %.0f MB (%.1f MB/s)", megabytes, megabytes / (time.time() - start))

    def watch() -> None:
        while not done.wait(PROGRESS_INTERVAL_S):
            report()

    before, start, done = blob_bytes(blobs), time.time(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
        report()
    finally:
        done.set()
