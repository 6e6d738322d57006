"""`shardline compile`: start a shard's back end, so that its cache fills, and say what was done."""

import asyncio
import tempfile
import time
from pathlib import Path

from shardline.layout import Layout
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.record import size_text
from shardline_shard.service.errand import run_errand


async def fill_cache(layout: Layout, stop: asyncio.Event) -> None:
    config, began_at = layout.config, time.monotonic()
    nothing = f"--device {config.device} has nothing to compile ahead."
    if config.device == "cpu":
        return print(nothing, flush=True)
    folder = _writable(config.cache_dir)
    before = _graph_files(folder)
    await run_errand(config, stop)
    if not (after := _graph_files(folder)):
        if config.kind.static_shapes:
            raise Refusal(f"The model started, but its graphs were not kept in {folder}.")
        return print(nothing, flush=True)  # a GPU that runs no Triton kernel
    new = [size for path, (size, _) in after.items() if before.get(path) != after[path]]
    done = (
        f"Wrote {len(new)} file(s), {size_text(sum(new))}, to {folder}"
        if new
        else f"Nothing had to be compiled: {folder} had it all"
    )
    return print(
        f"{done}, in {time.monotonic() - began_at:.0f} s. They are for {layout.summary}. "
        "Serve with the same settings and this --cache-dir.",
        flush=True,
    )


def _writable(cache_dir: str) -> Path:
    """Found out before an hour's work, and not after."""
    folder = Path(cache_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(
            f"{folder} cannot be written to ({error.strerror}). Change --cache-dir."
        ) from None
    return folder


def _graph_files(folder: Path) -> dict[Path, tuple[int, int]]:
    """The size and time of each. The self-check keeps its scores there too."""
    files = (p for p in folder.rglob("*") if p.is_file() and p.parent != folder / "self-check")
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}
