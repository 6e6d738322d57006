"""Share a few threads among callers, so that none can keep them all to itself."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Turns:
    """Callers take turns, and each one's smallest work goes first."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, dict[Future[Any], tuple[float, Callable[[], Any]]]] = {}

    def num_waiting(self, caller: Hashable) -> int:
        return len(self._waiting.get(caller, ()))

    async def run(self, work: Callable[[], T], caller: Hashable, size: float = 0) -> T:
        """Work that is cancelled while it waits is never begun."""
        future: Future[T] = Future()
        with self._lock:
            self._waiting.setdefault(caller, {})[future] = size, work
        self._threads.submit(self._run_next)
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._lock:
                if self._waiting.get(caller, {}).pop(future, None) and not self._waiting[caller]:
                    del self._waiting[caller]

    def _run_next(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            own = self._waiting.pop(caller := next(iter(self._waiting)))
            _, work = own.pop(future := min(own, key=lambda each: own[each][0]))
            if own:
                self._waiting[caller] = own
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # a native library's panic is no Exception
                future.set_exception(error)
