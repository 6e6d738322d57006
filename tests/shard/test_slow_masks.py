"""A request whose grammar's mask is slow sits out steps, and nothing else changes."""

import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace

import pytest

from shardline_proto.shard_pb2 import Grammar
from shardline_shard.base.request import Request, Sampling
from shardline_shard.engine.engine import Engine
from shardline_shard.sampling import masks
from shardline_shard.sampling.grammar import Guide
from tests.support.engines import load, tokens_of

GRAMMAR = Grammar(regex="(abcdefgh[0-9]){40}")  # repeats itself, so that drafts are partly right
PLAIN = Request((5, 6), 24, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


@pytest.fixture(params=["plain", "planning ahead", "drafting"])
def engine(model, request):
    can = replace(model.engine.capabilities, is_asynchronous=request.param == "planning ahead")
    limits = replace(model.engine.limits, max_draft_tokens=4 * (request.param == "drafting"))
    return Engine(model.engine._executor, can, limits, model.engine.vocabulary)


def guided(model):
    guide = model.grammars.guide(GRAMMAR, ())
    guide.compiled.result()
    return Request((5, 6, 7), 48, sampling=Sampling(temperature=1.0), guide=guide)


def run_until_ended(engine, outputs, *sequences):
    while not all(outputs[each] and outputs[each][-1].end for each in sequences):
        for sequence, output in engine.step(wait=True):
            engine.confirm(sequence)
            outputs[sequence].append(output)
    return [[token.id for token in tokens_of(outputs[each])] for each in sequences]


def test_others_go_on_while_a_mask_is_computed_and_no_token_changes(model, engine, monkeypatch):
    expected = run_until_ended(
        engine, defaultdict(list), *map(engine.submit, (guided(model), PLAIN))
    )
    slow, other = map(engine.submit, (guided(model), PLAIN))
    is_released, work, outputs = threading.Event(), masks.Masks.work, defaultdict(list)

    def held(self, **options):
        assert threading.current_thread() is not threading.main_thread()
        assert is_released.wait(30)
        work(self, **options)

    monkeypatch.setattr(masks, "MAX_DEBT_S", 0)
    monkeypatch.setattr(masks.Masks, "work", held)
    try:
        assert run_until_ended(engine, outputs, other) == expected[1:]
        assert len(tokens_of(outputs[slow])) == 1
    finally:
        is_released.set()
    assert run_until_ended(engine, outputs, slow, other) == expected
    assert [len(ids) for ids in expected] == [48, 24]


def test_a_caller_that_leaves_just_as_its_mask_is_looked_at_does_not_end_the_engine(model):
    class Leaving(Future):
        def done(self):
            if engine.last_plan:
                engine.cancel(slow)  # as another thread may, between any two questions
            return not engine.last_plan or super().done()

    engine = Engine(
        model.engine._executor,
        model.engine.capabilities,
        replace(model.engine.limits, max_batch_prefill_tokens=4),
        model.engine.vocabulary,
    )
    other = engine.submit(PLAIN)
    slow = engine.submit(Request((5, 6, 7), 4, guide=Guide(Leaving(), ())))
    assert len(run_until_ended(engine, defaultdict(list), other)[0]) == 24
