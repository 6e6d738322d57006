"""Read a grammar in TGI's spellings, OpenAI's and vLLM's."""

import re
from typing import Annotated, Any, Literal

import msgspec
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Meta, Struct

from shardline_proto.grammars import MAX_GRAMMAR_BYTES
from shardline_router.api.fields import refuse_unsupported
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


class StructuredOutputs(Struct):
    """vLLM's."""

    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None

    def translate(self) -> list[Grammar | None]:
        refuse_unsupported(
            structural_tag=self.structural_tag,
            whitespace_pattern=self.whitespace_pattern,
            disable_any_whitespace=self.disable_any_whitespace,
        )
        choices = (
            "|".join(re.sub(r"[ -/:-@\[-^`{-~]", _hex, c) for c in self.choice)
            if self.choice
            else None
        )
        fields = [GrammarField("regex", each) for each in (self.regex, choices) if each is not None]
        fields += [GrammarField("json", self.json)] * (self.json is not None)
        fields += [GrammarField("json_object")] * bool(self.json_object)
        own = [] if self.grammar is None else [_from_ebnf(self.grammar)]
        return [*(field.translate() for field in fields), *own]


def _hex(found: re.Match[str]) -> str:
    return f"\\x{ord(found[0]):02x}"


def _from_ebnf(text: str) -> Grammar:
    """llama.cpp's GBNF, or Lark."""
    _limited(Grammar("lark", text))
    try:
        return Grammar("lark", any_to_lark(text))
    except Exception as error:  # it raises just that
        raise Invalid(f"the grammar is neither GBNF nor Lark: {error}") from None


def _limited(grammar: Grammar) -> Grammar:
    """Before a chat's grammar is written around it, which takes time for each byte."""
    if (size := len(grammar.text)) > MAX_GRAMMAR_BYTES:
        raise Invalid(f"the grammar has {size} characters, and the limit is {MAX_GRAMMAR_BYTES}.")
    return grammar
