"""Costly work takes turns. How well that serves others is for `make bench-soak` to show."""

import asyncio
import gc
import threading
import time

import pytest

from shardline_router.pacing import SHARE, Pace, Pacer
from tests.support.apps import until, within


def spin(seconds):
    def goes_on():
        return time.thread_time() < end

    end = time.thread_time() + seconds
    while goes_on():
        pass


@pytest.mark.parametrize("way", ["step", "in_thread"])
async def test_costly_work_rests_while_others_are_served(way):
    pace, began = Pace(Pacer(lambda: True)), time.monotonic()
    for _ in range(10 if way == "step" else 1):
        await getattr(pace, way)(spin, 0.005 if way == "step" else 0.05)
    assert time.monotonic() - began > 0.03 / SHARE  # load can only make it longer


async def test_a_new_call_waits_for_nobody_and_then_goes_before_those_that_have_had_more():
    pacer, order = Pacer(lambda: True), []
    heavy, light = Pace(pacer), Pace(pacer)
    await heavy.step(spin, 0.02)
    waiting = asyncio.create_task(heavy.step(order.append, "heavy"))
    await asyncio.sleep(0)
    with pytest.raises(StopIteration):  # it has run to its end without yielding
        light.step(spin, 0.003).send(None)
    await within(asyncio.gather(waiting, light.step(order.append, "light")))
    assert order == ["light", "heavy"]


async def test_work_that_nobody_waits_for_is_abandoned():
    has_begun, ends = threading.Event(), []

    def work():
        has_begun.set()
        try:
            spin(20)
        except BaseException as error:
            ends.append(type(error))

    task = asyncio.create_task(Pace(Pacer(lambda: False)).in_thread(work))
    await until(has_begun.is_set)
    task.cancel()
    await until(lambda: ends)
    assert ends == [GeneratorExit]


async def test_a_finaliser_that_runs_in_abandoned_work_is_not_interrupted():
    has_begun, is_abandoned, ends = threading.Event(), threading.Lock(), []

    class Cycle:
        def __del__(self):
            ends.append("finalised")

    def work():
        has_begun.set()
        is_abandoned.acquire()
        time.sleep(0.01)
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect(0)
        ends.append("went on")

    is_abandoned.acquire()
    task = asyncio.create_task(Pace(Pacer(lambda: False)).in_thread(work))
    await until(has_begun.is_set)
    task.cancel()
    await asyncio.wait([task])
    is_abandoned.release()
    await until(lambda: "went on" in ends)
    assert ends == ["finalised", "went on"]
