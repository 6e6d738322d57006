"""Give costly work a small share of the router's time, in short steps, while others are served.

Python runs one thread at a time, so moving work off the event loop is not enough: the loop would
wait for that thread after each call to the system. The work has to rest.
"""

import asyncio
import gc
import heapq
import itertools
import sys
import time
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

SHARE = 0.2  # of the time, for all costly work together
TURN_S = 0.002  # each call has its first without waiting, and most need no other
TICK_S = 0.001  # of the event loop's timers
MAX_REST_S = 1  # for a thread, which may hold a lock that the event loop needs
NUM_THREADS = 64  # nearly all are resting, since they take turns

PACE: ContextVar["Pace"] = ContextVar("pace")

_is_collecting = False


def _follow_collector(phase: str, _: object) -> None:
    """It runs other code's finalisers in any thread, and those must be left alone."""
    global _is_collecting
    _is_collecting = phase == "start"


gc.callbacks.append(_follow_collector)


class Pacer:
    """Hands out turns, first to the call that has had the least."""

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self.threads = futures.ThreadPoolExecutor(NUM_THREADS, "paced")
        self._is_busy = is_busy
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._next_turn_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, used_s: float) -> None:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        heapq.heappush(self._waiting, (used_s, next(self._arrivals), turn))
        self._timer = self._timer or loop.call_later(0, self._give_turn)
        await turn

    def spend(self, seconds: float) -> None:
        """On work that has just been done."""
        began_at = max(self._next_turn_at, time.monotonic() - seconds)
        self._next_turn_at = began_at + seconds / (SHARE if self._is_busy() else 1)

    def _give_turn(self) -> None:
        while self._waiting and (now := time.monotonic()) >= self._next_turn_at:
            if not (turn := heapq.heappop(self._waiting)[-1]).cancelled():
                turn.set_result(None)
                self._next_turn_at = now
                self.spend(TURN_S)
        self._timer = None
        if self._waiting:
            delay_s = max(self._next_turn_at - time.monotonic(), TICK_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._give_turn)


class Pace:
    """What one call has had of the router's time."""

    def __init__(self, pacer: Pacer) -> None:
        self.is_costly = False  # its body may have so many parts that a loop over them is long
        self._pacer = pacer
        self._used_s = 0.0
        self._left_s = TURN_S

    async def step(self, work: Callable[..., T], *arguments: object) -> T:
        """Do a short piece of work on the event loop."""
        await self._take_turn()
        return self.at_once(work, *arguments)

    def at_once(self, work: Callable[..., T], *arguments: object) -> T:
        """Do it as part of the last step, letting no other call in between."""
        began = time.thread_time()
        try:
            return work(*arguments)
        finally:
            self._spend(time.thread_time() - began)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Do work that grows with the parts of the body."""
        return await (self.in_thread if self.is_costly else self.step)(work, *arguments)

    async def in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        """Do work of any length. Between its calls of Python functions it rests, or is abandoned.

        A trace function is the one way to pause code that is not ours, such as a chat template.
        """
        loop, is_wanted, began, due_at = asyncio.get_running_loop(), True, 0.0, 0.0

        async def rest(used_s: float) -> None:
            self._spend(used_s)
            await self._take_turn()

        def on_call(frame: FrameType, *_: object) -> None:
            nonlocal began, due_at
            if time.monotonic() < due_at:  # the cheaper clock
                return
            if _is_collecting or frame.f_code is _follow_collector.__code__:
                return
            if not is_wanted:
                raise GeneratorExit  # which is silent even in a generator that is being closed
            if (used_s := time.thread_time() - began) >= self._left_s:
                turn = asyncio.run_coroutine_threadsafe(rest(used_s), loop)
                futures.wait([turn], MAX_REST_S)
                turn.cancel()
                began, used_s = time.thread_time(), 0
            due_at = time.monotonic() + (self._left_s or TURN_S) - used_s

        def traced() -> T:
            nonlocal began, due_at
            began, due_at = time.thread_time(), time.monotonic() + self._left_s
            former = sys.gettrace()
            sys.settrace(on_call)
            try:
                return work(*arguments)
            finally:
                sys.settrace(former)
                loop.call_soon_threadsafe(self._spend, time.thread_time() - began)

        await self._take_turn()
        try:
            return await loop.run_in_executor(self._pacer.threads, traced)
        finally:
            is_wanted = False

    async def _take_turn(self) -> None:
        if self._left_s <= 0:
            await self._pacer.wait(self._used_s)
            self._left_s = TURN_S

    def _spend(self, seconds: float) -> None:
        self._used_s += seconds
        if seconds > self._left_s:
            self._pacer.spend(seconds - self._left_s)
        self._left_s = max(0, self._left_s - seconds)
