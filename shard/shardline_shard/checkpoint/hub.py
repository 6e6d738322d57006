"""Turn a model id into a folder, downloading from the Hub what the cache lacks."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from shardline_shard.config import ShardConfig
from shardline_shard.errors import Refusal

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
]
PROGRESS_INTERVAL_S = 2
HUB_TIMEOUT_S = 10


@dataclass(frozen=True)
class Source:
    """A folder that holds at least the model's small files."""

    config: ShardConfig
    folder: Path
    sha: str | None = None  # set for a model from the Hub
    pipeline_tag: str | None = None

    def fetch(self, names: list[str]) -> None:
        """Download those of these files that the folder lacks and the repository has."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.sha and missing:
            log.info("Downloading %s", ", ".join(missing))
            with _progress(self.folder.parents[1] / "blobs"):
                _download(self.config, self.sha, missing)


def locate(config: ShardConfig) -> Source:
    path = Path(config.model_id).expanduser()
    if path.is_dir():
        if config.revision not in (None, "main"):
            log.info("--revision has nothing to do: %s is a folder.", path)
        return Source(config, path)
    if path.exists():
        raise Refusal(f"{path} is a file. Give --model-id the folder that holds config.json.")

    disable_progress_bars()
    folder = _download(config, config.revision, SMALL_FILES)
    pipeline_tag = None
    with suppress(Exception):  # the tag only sets a default, so a start from the cache goes on
        api = HfApi(token=config.hub_token)
        info = api.model_info(config.model_id, revision=folder.name, timeout=HUB_TIMEOUT_S)
        pipeline_tag = info.pipeline_tag
    return Source(config, folder, folder.name, pipeline_tag)


def _download(config: ShardConfig, revision: str | None, names: list[str]) -> Path:
    model = config.model_id
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=names,
            token=config.hub_token,
            cache_dir=config.huggingface_hub_cache,
        )
    except HFValidationError:
        raise Refusal(f"{model} is neither a folder nor a Hub id such as owner/name.") from None
    except GatedRepoError:
        raise Refusal(
            f"{model} is gated. Accept its terms on the Hub, and set HF_TOKEN to a token of that "
            "account."
        ) from None
    except RepositoryNotFoundError:
        raise Refusal(
            f"{model} is not a folder, and the Hub has no such model. Check the spelling; for a "
            "private model, set HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise Refusal(f"{model} has no revision {revision!r}. Check --revision.") from None
    except LocalEntryNotFoundError as error:
        why = (
            "HF_HUB_OFFLINE is set"
            if constants.HF_HUB_OFFLINE
            else f"the Hub did not supply it ({error.__cause__ or error})"
        )
        raise Refusal(f"{model} is not a folder and is not in the cache, and {why}.") from None
    except OSError as error:
        raise Refusal(f"{model} could not be downloaded: {error}") from None
    return Path(folder)


@contextmanager
def _progress(blobs: Path) -> Iterator[None]:
    """Log how the cache grows. Unlike a progress bar, this reads well in a container's log."""

    def size() -> int:
        total = 0
        for blob in blobs.glob("*"):
            with suppress(FileNotFoundError):  # renamed as it completed
                total += blob.stat().st_size
        return total

    def report() -> None:
        megabytes = (size() - before) / 1e6
        log.info("Downloaded %.0f MB (%.1f MB/s)", megabytes, megabytes / (time.time() - start))

    def watch() -> None:
        while not done.wait(PROGRESS_INTERVAL_S):
            report()

    before, start, done = size(), time.time(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
        report()
    finally:
        done.set()
