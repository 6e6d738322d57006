"""Everyday schemas are taken, and no other can harm the router or a shard."""

import asyncio
import datetime
import decimal
import enum
import json
import pathlib
import random
import re
import socket
import threading
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from shardline_proto import grammars
from shardline_proto import shard_pb2 as pb
from shardline_proto.grammars import TooCostly, Trials
from shardline_router.errors import Invalid, Overloaded
from shardline_router.generation import Grammar
from shardline_router.prompt.grammar import MAX_COSTLY, check_grammar
from shardline_router.prompt.schemas import closed, closed_grammar
from shardline_shard.base.errors import RequestError
from shardline_shard.sampling.detokenizer import Vocabulary
from shardline_shard.sampling.grammar import Grammars
from tests.support import tokenizers
from tests.support.apps import until


def schema(value):
    return Grammar("json_schema", json.dumps(value))


def check(grammar):
    asyncio.run(check_grammar(grammar))


def guide(grammar, tokenizer):
    compiler = Grammars(tokenizer.to_str(), tokenizer.get_vocab_size(), [tokenizers.EOS])
    return compiler.guide(pb.Grammar(**{grammar.kind: grammar.text}), ())


def chain(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return schema({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}})


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel, extra="forbid", json_schema_extra={"x-note": 1}):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: uuid.UUID
    wakes: datetime.time
    home: Annotated[pathlib.Path, pydantic.Field(json_schema_extra={"maxLength": 3})]
    mood: enum.Enum("Mood", ["calm", "cross"])
    flags: Annotated[set[bool], pydantic.Field(max_length=2)]
    pair: tuple[bool, None]


@pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.sentencepiece])
def test_random_choices_within_a_pydantic_schema_give_a_valid_object(make):
    grammar, tokenizer = schema(Owner.model_json_schema()), make()
    check(grammar)
    for seed in range(3):
        masks, ids, rng = guide(grammar, tokenizer), [], random.Random(seed)
        while ids[-1:] != [tokenizers.EOS]:
            ids.append(rng.choice(np.flatnonzero(masks.allowed(ids, 0)).tolist()))
        Owner.model_validate_json(Vocabulary(tokenizer, []).decode(ids[:-1], continues=True))


def test_other_everyday_types_are_taken():
    class Order(pydantic.BaseModel):
        price: decimal.Decimal
        site: pydantic.HttpUrl
        secret: pydantic.SecretStr
        when: datetime.datetime | None
        counts: dict[Literal["a", "b"], int]
        parts: list["Order"]

    check(schema(Order.model_json_schema()))
    check(chain(50))


def test_a_keyword_that_cannot_be_enforced_is_refused_in_a_response_format():
    with pytest.raises(Invalid, match="`uniqueItems` cannot be enforced"):
        closed_grammar(schema(Owner.model_json_schema()))


NESTED = r"((\w{1,20}\s?){1,30}\.?){1,30}"
PATTERNED = {"type": "string", "pattern": f"^{NESTED}$"}
LISTED = {"properties": {"properties": {"const": {"properties": {"a": 1}}}}}


def test_objects_are_kept_to_the_properties_that_they_list():
    def around(inner):
        return {"$defs": {"a": inner}, "anyOf": [{"items": inner}, {"type": "object"}]}

    assert closed(around(LISTED)) == around(LISTED | {"additionalProperties": False})


@pytest.mark.parametrize(
    "needs_others",
    [
        LISTED | {"additionalProperties": True},
        LISTED | {"required": ["unlisted"]},
        LISTED | {"anyOf": [{"properties": {"b": {}}}]},
        {"$defs": {"a": LISTED}, "allOf": [{"$ref": "#/$defs/a"}, {"properties": {"b": {}}}]},
    ],
)
def test_an_object_that_needs_other_properties_stays_open(needs_others):
    assert closed(needs_others) == needs_others


def test_json_cannot_be_padded_with_blanks_for_ever():
    tokenizer = tokenizers.byte_level()
    masks, blank = guide(schema({"type": "object"}), tokenizer), tokenizer.token_to_id("Ġ")
    ids = [tokenizer.token_to_id("{")]
    while masks.allowed(ids, 0)[blank] and len(ids) < 100:
        ids.append(blank)
    assert len(ids) == 41


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (Grammar("json_schema", "{"), "EOF"),
        (Grammar("json_schema", "[]"), "object"),
        (Grammar("json_schema", '{"items":' * 5000 + "{}" + "}" * 5000), "recursion limit"),
        (schema({"type": "strnig"}), "strnig"),
        (schema({"$ref": "#/$defs/absent"}), "absent"),
        (schema({"$ref": "#"}), "no text can satisfy"),
        (schema({"enum": ["x" * 2**18]}), "limit is 262144"),
        (chain(4000), "nested too deeply"),
        (Grammar("regex", "(" * 5000 + ")" * 5000), "invalid regex"),
        (Grammar("regex", NESTED), "too ambiguous"),
        (
            schema(
                {"prefixItems": [{"type": "string"}, PATTERNED], "minItems": 2, "type": "array"}
            ),
            "too ambiguous",
        ),
        (Grammar("lark", 'start: "a" never | "b"\nnever: never'), "neither continued nor ended"),
        pytest.param(Grammar("regex", "a?" * 100_000), "Simplify", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(Invalid, match=re.escape(cause)):
        check(grammar)


def test_a_grammar_that_would_overflow_the_stack_does_not_end_a_shard():
    with pytest.raises(RequestError, match="nested too deeply"):
        guide(chain(4001), tokenizers.byte_level()).allowed([], 0)


def test_a_reference_is_never_fetched_or_read(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in (url, (tmp_path / "schema.json").as_uri()):
            with pytest.raises(Invalid, match=r"schema\.json"):
                check(schema({"$ref": reference}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_schema_that_runs_out_of_time_is_tried_once(monkeypatch):
    started, run = [], grammars.subprocess.run
    monkeypatch.setattr(grammars, "MAX_CPU_S", 0.2)
    monkeypatch.setattr(
        grammars.subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k)
    )

    async def ask(count):
        asking = (check_grammar(Grammar("regex", "b?" * 100_000)) for _ in range(count))
        return await asyncio.gather(*asking, return_exceptions=True)

    errors = asyncio.run(ask(3)) + asyncio.run(ask(1))
    assert all("takes over 0.2 s" in str(error) for error in errors)
    assert len(started) == 2  # a quick trial, and a slow one


class Attempts:
    """In place of the process. A pattern is as costly as it says, and is held until released."""

    def __init__(self):
        self.begun, self.release = [], threading.Semaphore(0)

    def __call__(self, source, is_patient=False):
        if "costly" in source and not is_patient:
            raise TooCostly
        self.begun.append(source)
        if "costly" in source or "held" in source:
            assert self.release.acquire(timeout=30)
        return ""

    async def have_begun(self, count):
        await until(lambda: len(self.begun) == count)


@pytest.fixture
def attempts():
    yield (attempts := Attempts())
    attempts.release.release(100)


async def test_costly_grammars_hold_up_no_cheap_one_and_only_a_few_may_wait(attempts, monkeypatch):
    monkeypatch.setattr("shardline_router.prompt.grammar._trials", Trials(attempts, MAX_COSTLY))

    def ask(pattern, client="a"):
        return asyncio.create_task(check_grammar(Grammar("regex", pattern), client))

    first = ask("costly")
    await attempts.have_begun(1)
    waiting = [ask(f"costly{n}") for n in range(MAX_COSTLY + 1)]
    [refused], waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(refused.exception(), Overloaded)
    await ask("cheap")
    others = ask("costly, of another", "b")
    await ask("cheap too")
    attempts.release.release(100)
    await asyncio.gather(first, others, *waiting)


async def test_known_grammars_do_not_wait_and_callers_take_turns_with_new_ones(attempts):
    trials = Trials(attempts)
    await trials.check("known", "b")
    flood = [asyncio.create_task(trials.check(f"held {n}", "a")) for n in range(9)]
    await attempts.have_begun(3)
    await trials.check("known", "b")
    new = asyncio.create_task(trials.check("a longer one", "b"))
    await asyncio.sleep(0.01)
    attempts.release.release(2)
    await new
    for task in flood:
        task.cancel()
    await asyncio.wait(flood)
    attempts.release.release(100)
    await trials.check("the last, and the longest", "a")
    assert len(attempts.begun) <= 7  # those that nobody wants any more were never tried


async def test_a_trial_goes_on_for_those_who_stay(attempts):
    trials = Trials(attempts)
    leaves, stays = (asyncio.create_task(trials.check("costly", name)) for name in "ab")
    await attempts.have_begun(1)
    leaves.cancel()
    await asyncio.wait([leaves])
    attempts.release.release()
    assert (await stays, attempts.begun) == (True, ["costly"])
