"""Remove the partial files that a download leaves in the Hub's cache when its process ends.

The Hub's client gives each a name of its own, and so never resumes it. Its older versions write
`<blob>.incomplete`, which they do resume, and that is kept until the blob is whole.
"""

import fcntl
import logging
import re
import time
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

# On some network volumes a lock holds only on its own host, so a file must be still as well.
QUIET_S = 5


def remove_own() -> None:
    """For a process that is about to end, with threads that may still be downloading."""
    with suppress(OSError):
        for descriptor in list(Path("/proc/self/fd").iterdir()):
            with suppress(OSError):  # it has been closed
                if _is_useless(path := descriptor.readlink()):
                    path.unlink()


def remove_abandoned(repository: Path) -> None:
    """Those of processes that were killed. What another process is downloading stays."""
    found = {}
    for path in repository.glob("blobs/*.incomplete"):
        with suppress(OSError):  # it has been completed
            if _is_useless(path) and not _is_locked(path):
                found[path] = path.stat()
    last_write = max((stat.st_mtime for stat in found.values()), default=0)
    time.sleep(min(QUIET_S, max(0, last_write + QUIET_S - time.time())))
    for path, before in found.items():
        with suppress(OSError):  # or it is another user's
            if path.stat().st_mtime_ns == before.st_mtime_ns:
                path.unlink()
                log.info("Removed %s, which an interrupted download had left", path)


def _is_useless(path: Path) -> bool:
    match = re.fullmatch(r"(\w+)(\.\w+)?\.incomplete", path.name)
    return match is not None and (bool(match[2]) or path.with_name(match[1]).exists())


def _is_locked(partial: Path) -> bool:
    """The client holds the blob's lock for as long as it writes."""
    repository, blob = partial.parents[1], partial.name.partition(".")[0]
    try:
        with (repository.parent / ".locks" / repository.name / f"{blob}.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
