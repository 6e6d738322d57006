"""Write the grammar of a whole chat reply: reasoning, and then content or tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from llguidance import regex_to_lark

from shardline_router.errors import Invalid
from shardline_router.generation import Grammar, Tool, Tools
from shardline_router.prompt.arguments import Schema
from shardline_router.prompt.formats import PLAIN, CallFormat, Layout, Thinking
from shardline_router.prompt.patterns import GAP, WORD, Pattern, Piece, alternatives, joined, pieces
from shardline_router.prompt.values import Rules, Values, by_llguidance

TERMINALS = (r"GAP: /[ \t\r\n]{1,40}/", r"TEXT: /(?s:.+)/")
BLANKS = r"[ \t\r\n]*"
OTHER_KEY = r"[A-Za-z0-9_.-]{1,64}"  # than those that a schema lists
# A model that was only told how to call must be led there, or it would put it in a code fence.
PLAIN_PROSE = rf"/{BLANKS}[^ \t\r\n{{`](?s:.*)/"


def reply_grammar(
    layout: Layout,
    tools: Tools | None,
    content: Grammar | None,
    most_thought: int | None = None,
    has_limits: bool = True,
) -> Grammar | None:
    """`content` is what the request asks of the reply's content. `most_thought` is in tokens."""
    if not tools and (layout.is_plain or not (content or (layout.thinking and most_thought))):
        return content
    try:
        return Grammar(
            "lark", _Writer(Rules(has_limits), layout, tools, content, most_thought).text()
        )
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Invalid(f"the grammar or tool schema cannot be used: {error}") from None


class _Writer:
    def __init__(
        self,
        rules: Rules,
        layout: Layout,
        tools: Tools | None,
        content: Grammar | None,
        most: int | None,
    ) -> None:
        self._rules, self._layout, self._tools, self._content = rules, layout, tools, content
        self._most_thought = most
        self._glue = self._optional(layout.frame.glue)
        self._thought = self._free = self._text_with(layout.word_ids)
        if not most:  # or a thought could pass for content
            self._free = self._text_with(layout.word_ids + layout.quotable_ids)
        self._offered = tools.callable if tools else []

    def text(self) -> str:
        form = self._layout.calls if self._tools else None
        calls = self._calls(form) if form else ""
        reply = self._rules.add(" | ".join(self._answers(form, calls)))
        if thinking := self._layout.thinking:
            reply = " | ".join(self._after_thought(thinking, reply, calls))
        return "\n".join(["start: reply", f"reply: {reply}", *self._rules.lines, *TERMINALS])

    def _text_with(self, ids: Sequence[int]) -> str:
        words = ",".join(f"{a}-{b}" for a, b in _ranges(ids))
        return self._rules.add(f"(TEXT | <[{words}]>)*" if words else "TEXT?")

    def _after_thought(self, thinking: Thinking, answer: str, calls: str) -> Iterator[str]:
        opener, closer, most = "", self._pattern(thinking.closer), self._most_thought
        if thinking.opener:
            opener = f"{self._glue} GAP? {self._pattern(thinking.opener)}"
            yield f"(GAP? {closer})? {answer}"
        if most and not thinking.closer.startswith((*self._layout.marker_ids,)):
            raise Invalid("this model ends its thoughts with no token, so they take no budget.")
        free = f"{self._rules.add('TEXT', f'[max_tokens={most}]')}?" if most else self._thought
        body = f"{free} {closer}" if most else self._until(thinking.closer, free)
        yield rf"{opener} {body} /\n{{1,2}}/? {'reply' if self._may_begin_again else answer}"
        if calls and (own := self._layout.opener_in_thought):
            yield f"{opener} {free} {self._pattern(own)} {calls}"

    @property
    def _may_begin_again(self) -> bool:
        """After a message, where thoughts and content are each one of any number."""
        thinking = self._layout.thinking
        is_open = thinking and not thinking.opener
        return bool(self._layout.frame.thought and not (is_open or self._most_thought))

    def _answers(self, form: CallFormat | None, calls: str) -> Iterator[str]:
        frame, glue = self._layout.frame, self._glue
        begun = f"{glue} GAP? {self._pattern(form.opener)} {calls}" if form else ""
        if begun:
            yield begun
        if self._tools and self._tools.is_required:
            return
        opens = f"{glue} GAP? {self._pattern(frame.opens)}" if frame.opens else ""
        closed = f"({self._pattern(frame.closes)} {glue})?" if frame.closes else ""
        if self._content:
            yield f"{opens} {self._shaped(self._content, form)} {closed}"
        elif frame.closes:
            again = "reply" if self._may_begin_again else begun
            after = f"({again} | {glue})" if again else glue
            yield f"{opens} ({self._free} | {self._until(frame.closes)} {after})"
        elif form and not form.opener:
            yield f"{self._prose(form)}?"
        elif form:
            assert self._tools
            goes_on = self._tools.is_parallel and (form.tail or form.closer)
            turn = f"{self._until(form.opener)} {calls}"
            yield f"({turn})* {self._free}" if goes_on else f"{self._free} | {turn}"
        else:
            yield self._free

    def _shaped(self, content: Grammar, form: CallFormat | None) -> str:
        if content.kind == "regex":
            return f"/{regex_to_lark(content.text, '')}/"
        if content.kind == "lark":
            return self._rules.add(f"%lark {{\n{content.text}\n}}")
        schema = json.loads(content.text)
        if not isinstance(schema, dict):
            raise ValueError("it is no JSON object.")
        if form and not form.opener:  # its first lexemes must be those that begin a call
            return Values(self._rules, own := Schema(schema)).of(own.root)
        return self._rules.add(by_llguidance(schema))

    def _prose(self, form: CallFormat) -> str:
        """Where calls have no opener: any text that does not begin with the whole head of one."""
        if form is PLAIN:
            return PLAIN_PROSE
        own = [[*pieces(h.rstrip(), [*self._layout.marker_ids])] for h in alternatives(form.head)]
        names = "|".join(_escaped(tool.name) for tool in self._offered)
        texts = [_regex(h, f"({names})") for h in own if all(kind != "marker" for kind, _ in h)]
        body = f"/(?s:.+)/ & ~/{BLANKS}({'|'.join(texts)})(?s:.*)/"
        return f"({self._rules.add(body, stem='P')} ({self._free}))"

    def _calls(self, form: CallFormat) -> str:
        """What follows the opener."""
        assert self._tools
        call = self._rules.add(" | ".join(self._call(form, tool) for tool in self._offered))
        more = f"({self._pattern(form.separator)} {call})*" if self._tools.is_parallel else ""
        return self._rules.add(f"{call} {more} {self._pattern(form.closer)} GAP?")

    def _call(self, form: CallFormat, tool: Tool) -> str:
        own = Schema(tool.parameters)
        # The lexer never goes back. So against prose a head is one lexeme, with the blanks before
        # it, and against JSON content it has that JSON's lexemes.
        is_bare = not (form.opener or self._layout.frame.closes)
        spelled = joined("~" * is_bare, form.head)
        head = self._pattern(spelled, _escaped(tool.name), is_fine=is_bare and bool(self._content))
        if not form.parameter:
            arguments = Values(self._rules, own).of(own.root, only=frozenset(["object"]))
            return f"{head} GAP? {arguments} {self._pattern(form.tail)}"
        quote = (self._pattern(form.quote), self._until(form.quote)) if form.quote else None
        values = Values(self._rules, own, is_loose=not quote, quote=quote)

        def member(key: str | Sequence[str], schema: object) -> str:
            named = self._pattern(
                form.parameter, key=_escaped(key) if isinstance(key, str) else key
            )
            if not form.value_end:
                return f"{named} GAP? {values.of(schema)}"
            end = self._pattern(form.value_end)
            if "string" not in own.kinds(schema):
                return f"{named} GAP? {values.of(schema)} GAP? {end}"
            if not (listed := own.choices(schema)):
                return f"{named} {self._until(form.value_end)}"
            texts = {*map(str, listed), *(json.dumps(v) for v in listed if not isinstance(v, str))}
            padding = f"({_escaped(form.padding)})?"
            return f"{named} /{padding}({'|'.join(map(_escaped, sorted(texts)))}){padding}/ {end}"

        comma = "" if form.value_end else self._pattern("~,")
        arguments = values.members(own.arguments(), member, comma)
        return f"{head} {arguments} {self._pattern(form.tail)}"

    def _until(self, pattern: Pattern, free: str = "") -> str:
        """Any text, and then the pattern."""
        options, free = [], free or self._free
        for own in alternatives(pattern):
            parts = [*pieces(own, [*self._layout.marker_ids])]
            at = next((i for i, (kind, _) in enumerate(parts) if kind == "marker"), len(parts))
            lead = f"/(?s:.*){_regex(parts[:at])}/" if at else ""
            if at == len(parts):
                options.append(f"{free} {self._rules.add(lead, '[lazy]')}")
            else:
                options.append(f"{free} {lead} {self._sequence(parts[at:])}")
        return f"({' | '.join(options)})"

    def _optional(self, pattern: Pattern) -> str:
        return f"{self._pattern(pattern)}?" if pattern else ""

    def _pattern(
        self, pattern: Pattern, name: str = "", key: str | Sequence[str] = "", is_fine: bool = False
    ) -> str:
        """`name` and `key` are regular expressions. A list of keys means any but those."""
        each = ([*pieces(own, [*self._layout.marker_ids])] for own in alternatives(pattern))
        options = [self._sequence(parts, name, key, is_fine) for parts in each]
        return f"({' | '.join(options)})" if options else ""

    def _sequence(
        self,
        parts: list[Piece],
        name: str = "",
        key: str | Sequence[str] = "",
        is_fine: bool = False,
    ) -> str:
        """Text between markers is one lexeme. Blanks at the very end are a second one."""
        out = []
        for apart, own in groupby(parts, lambda p: p[0] == "marker" or (is_fine and p[0] == "gap")):
            run = [*own]
            if apart or all(kind == "gap" for kind, _ in run):
                ids = self._layout.marker_ids
                out += [f"<[{ids[text]}]>" if kind == "marker" else "GAP?" for kind, text in run]
                continue
            has_gap = run[-1][0] == "gap" and run[-1] is parts[-1]
            while has_gap and run and run[-1][0] == "gap":
                run.pop()
            if isinstance(key, str) or ("hole", "$key") not in run:
                out += [f"/{_regex(run, name, str(key))}/"] * bool(run)
            else:
                listed = _regex(run, name, f"({'|'.join(map(_escaped, key))})")
                but = f" & ~/{listed}/" if key else ""
                out.append(self._rules.add(f"/{_regex(run, name, OTHER_KEY)}/{but}", stem="K"))
            out += ["GAP?"] * has_gap
        return " ".join(out)


def _regex(parts: Sequence[Piece], name: str = "", key: str = "") -> str:
    holes = {"$name": name, "$key": key, "$id": WORD, "$type": WORD}
    return "".join(
        _escaped(text) if kind == "text" else holes.get(text, GAP) for kind, text in parts
    )


def _escaped(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z_\x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text)


def _ranges(ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    for _, own in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        run = [token_id for _, token_id in own]
        yield run[0], run[-1]
