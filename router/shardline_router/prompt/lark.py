"""Write the grammar of a whole chat reply: reasoning, and then content or tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from llguidance import regex_to_lark

from shardline_router.errors import Invalid
from shardline_router.generation import Grammar, Tool, Tools
from shardline_router.prompt.formats import PLAIN, CallFormat, Layout, Thinking
from shardline_router.prompt.patterns import GAP, WORD, Pattern, Piece, alternatives, joined, pieces
from shardline_router.prompt.schemas import for_arguments, kinds_of, members_of
from shardline_router.prompt.values import Rules, Values, by_llguidance, choices_of

TERMINALS = (r"GAP: /[ \t\r\n]{1,16}/", r"TEXT: /(?s:.+)/")
BLANKS = r"[ \t\r\n]*"
OTHER_KEY = r"[A-Za-z0-9_.-]{1,64}"  # than those that a schema lists
# A model that was only told how to call must be led there, or it would put it in a code fence.
PLAIN_PROSE = rf"/{BLANKS}[^ \t\r\n{{`](?s:.*)/"


def reply_grammar(
    layout: Layout, tools: Tools | None, content: Grammar | None, most_thought: int | None = None
) -> Grammar | None:
    """`content` is what the request asks of the reply's content. `most_thought` is in tokens."""
    if not tools and (layout.is_plain or not (content or (layout.thinking and most_thought))):
        return content
    try:
        return Grammar("lark", _Writer(layout, tools, content).text(most_thought))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Invalid(f"the grammar or tool schema cannot be used: {error}") from None


class _Writer:
    def __init__(self, layout: Layout, tools: Tools | None, content: Grammar | None) -> None:
        self._layout, self._tools, self._content = layout, tools, content
        self._rules = Rules()
        self._glue = self._optional(layout.frame.glue)
        words = ",".join(f"{a}-{b}" for a, b in _ranges(layout.word_ids))
        self._free = self._rules.add(f"(TEXT | <[{words}]>)*" if words else "TEXT?")
        self._offered = tools.callable if tools else []

    def text(self, most_thought: int | None) -> str:
        form = self._layout.calls if self._tools else None
        calls = self._calls(form) if form else ""
        start = self._rules.add(" | ".join(self._answers(form, calls)))
        if thinking := self._layout.thinking:
            start = " | ".join(self._after_thought(thinking, most_thought, start, calls))
        return "\n".join([f"start: {start}", *self._rules.lines, *TERMINALS])

    def _after_thought(
        self, thinking: Thinking, most: int | None, answer: str, calls: str
    ) -> Iterator[str]:
        opener, closer, body = "", self._pattern(thinking.closer), self._until(thinking.closer)
        if thinking.opener:
            opener = f"{self._glue} GAP? {self._pattern(thinking.opener)}"
            yield f"(GAP? {closer})? {answer}"
        if most and not thinking.closer.startswith((*self._layout.marker_ids,)):
            raise Invalid("this model ends its thoughts with no token, so they take no budget.")
        free = f"{self._rules.add('TEXT', f'[max_tokens={most}]')}?" if most else self._free
        yield rf"{opener} {f'{free} {closer}' if most else body} /\n{{1,2}}/? {answer}"
        if calls and (own := self._layout.opener_in_thought):
            yield f"{opener} {free} {self._pattern(own)} {calls}"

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
            after = f"({begun} | {glue})" if begun else glue
            yield f"{opens} ({self._free} | {self._until(frame.closes)} {after})"
        elif form and not form.opener:
            yield f"{self._prose(form)}?"
        else:
            yield self._free
            if form:
                yield f"{self._until(form.opener)} {calls}"

    def _shaped(self, content: Grammar, form: CallFormat | None) -> str:
        if content.kind == "regex":
            return f"/{regex_to_lark(content.text, '')}/"
        if content.kind == "lark":
            return self._rules.add(f"%lark {{\n{content.text}\n}}")
        schema = json.loads(content.text)
        if not isinstance(schema, dict):
            raise ValueError("it is no JSON object.")
        if form and not form.opener:  # its first lexemes must be those that begin a call
            return Values(self._rules, own := for_arguments(schema)).of(own)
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
        root = for_arguments(tool.parameters)
        # The lexer never goes back. So against prose a head is one lexeme, with the blanks before
        # it, and against JSON content it has that JSON's lexemes.
        is_bare = not (form.opener or self._layout.frame.closes)
        spelled = joined("~" * is_bare, form.head)
        head = self._pattern(spelled, _escaped(tool.name), is_fine=is_bare and bool(self._content))
        if not form.parameter:
            arguments = Values(self._rules, root := root | {"type": "object"}).of(root)
            return f"{head} GAP? {arguments} {self._pattern(form.tail)}"
        quote = (self._pattern(form.quote), self._until(form.quote)) if form.quote else None
        values = Values(self._rules, root, is_loose=not quote, quote=quote)

        def member(key: str | Sequence[str], schema: object) -> str:
            own = self._pattern(form.parameter, key=_escaped(key) if isinstance(key, str) else key)
            if not form.value_end:
                return f"{own} GAP? {values.of(schema)}"
            end, listed = self._pattern(form.value_end), choices_of(schema)
            if "string" not in kinds_of(schema, root):
                return f"{own} GAP? {values.of(schema)} GAP? {end}"
            if not listed:
                return f"{own} {self._until(form.value_end)}"
            texts = (v if isinstance(v, str) else json.dumps(v) for v in listed)
            padding = f"({_escaped(form.padding)})?"
            return f"{own} /{padding}({'|'.join(map(_escaped, texts))}){padding}/ {end}"

        comma = "" if form.value_end else self._pattern("~,")
        arguments = values.members(members_of(root)[1], member, comma)
        return f"{head} {arguments} {self._pattern(form.tail)}"

    def _until(self, pattern: Pattern) -> str:
        """Any text, and then the pattern."""
        options = []
        for own in alternatives(pattern):
            parts = [*pieces(own, [*self._layout.marker_ids])]
            at = next((i for i, (kind, _) in enumerate(parts) if kind == "marker"), len(parts))
            lead = f"/(?s:.*){_regex(parts[:at])}/" if at else ""
            if at == len(parts):
                options.append(self._rules.add(lead, "[lazy]"))
            else:
                options.append(f"{self._free} {lead} {self._sequence(parts[at:])}")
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
    holes = {"$name": name, "$key": key, "$id": WORD}
    return "".join(
        _escaped(text) if kind == "text" else holes.get(text, GAP) for kind, text in parts
    )


def _escaped(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z_\x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text)


def _ranges(ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    for _, own in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        run = [token_id for _, token_id in own]
        yield run[0], run[-1]
