"""Everyday schemas are taken, and no other can harm the router or a shard."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import re
import socket
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar
from shardline_router.prompt.grammar import check_grammar
from shardline_router.prompt.schemas import closed, closed_grammar
from shardline_shard.errors import RequestError
from shardline_shard.sampling.grammar import Grammars
from shardline_shard.sampling.text import Vocabulary
from tests.support import tokenizers


def schema(value):
    return Grammar("json_schema", json.dumps(value))


def guide(grammar, tokenizer):
    grammars = Grammars(tokenizer.to_str(), tokenizer.get_vocab_size(), [tokenizers.EOS])
    return grammars.guide(pb.Grammar(**{grammar.kind: grammar.text}), ())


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
    check_grammar(grammar)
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

    check_grammar(schema(Order.model_json_schema()))
    check_grammar(chain(50))


def test_a_keyword_that_cannot_be_enforced_is_refused_in_a_response_format():
    with pytest.raises(Invalid, match="`uniqueItems` cannot be enforced"):
        closed_grammar(schema(Owner.model_json_schema()))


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
        pytest.param(Grammar("regex", "a?" * 100_000), "Simplify", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(Invalid, match=re.escape(cause)):
        check_grammar(grammar)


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
                check_grammar(schema({"$ref": reference}))
        with pytest.raises(BlockingIOError):
            listener.accept()
