"""Read a grammar in TGI's spellings and OpenAI's, which every route takes alike."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from shardline_proto.grammars import MAX_GRAMMAR_BYTES
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar

Schema = dict[str, Any]


class NamedSchema(Struct):
    schema: Schema | None = None


class GrammarField(Struct):
    """`grammar`, or `response_format`."""

    type: Literal["text", "regex", "json", "json_object", "json_schema"]
    value: Schema | str | None = None  # TGI's
    json_schema: NamedSchema | None = None  # OpenAI's

    def translate(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise Invalid("a grammar of type `regex` needs a string as its `value`.")
            return _limited(Grammar("regex", self.value))
        schema = self.json_schema.schema if self.json_schema else self.value
        if self.type == "json_schema" and isinstance(self.value, dict):
            schema = self.value.get("schema", self.value)
        if schema is None:
            if self.type != "json_object":
                raise Invalid(f"a grammar of type `{self.type}` needs a schema.")
            schema = {"type": "object"}
        try:
            text = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
        except RecursionError:
            raise Invalid("the schema is nested too deeply.") from None
        return _limited(Grammar("json_schema", text))


def _limited(grammar: Grammar) -> Grammar:
    """Before a chat's grammar is written around it, which takes time for each byte."""
    if (size := len(grammar.text)) > MAX_GRAMMAR_BYTES:
        raise Invalid(f"the grammar has {size} characters, and the limit is {MAX_GRAMMAR_BYTES}.")
    return grammar
