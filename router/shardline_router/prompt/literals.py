"""Turn a value that is written as JSON, as Python or in Gemma's way into JSON, as it arrives."""

import json
import re

from shardline_router.prompt.patterns import KEY_ENDS

_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\(?:U000{_HEX}{{5}}|u{_HEX}{{4}}|x{_HEX}{{2}}|[^Uux]|[Uux](?={_HEX}*[^0-9a-fA-F]))"
_BARE_KEY = re.compile(rf"(.{{1,128}}?)\s*(?=:{KEY_ENDS})")
_IN_STRING = {mark: re.compile(rf"(?:{_ESCAPE}|[^{mark}\\])*") for mark in "\"'"}
_TO_MEND = re.compile(rf'{_ESCAPE}|["\x00-\x1f]')
_NUMBER = re.compile(r"-?\d.*")


class Literal:
    """With a `quote`, strings lie between two of those, and have no escapes."""

    def __init__(self, quote: str = "", restore: dict[int, str] | None = None) -> None:
        """`restore` has the text of any signs for markers."""
        self.is_done = False
        self._quote, self._restore = quote, {} if restore is None else restore
        opens, ends = (re.escape(quote), "") if quote else ("[\"']", "\"'")
        ends += r"\s,:\[\]{}()"
        self._lexeme = re.compile(rf"({opens})|([^{ends}]+)(?=[{ends}])|([{ends}])")
        self._closer = ""  # of the string that it is in
        self._open: list[str] = []  # brackets
        self._wants_key = False

    def take(self, text: str) -> tuple[str, str]:
        """The JSON that is now sure, and the rest of the text."""
        out, at = [], 0
        while at < len(text) and not self.is_done:
            step = self._in_string if self._closer else self._between_strings
            own, end = step(text, at)
            if end == at:
                break
            out.append(own)
            at = end
        return "".join(out), text[at:]

    def _between_strings(self, text: str, at: int) -> tuple[str, int]:
        if self._quote and self._wants_key and not (text[at].isspace() or text[at] in ":}"):
            key = _BARE_KEY.match(text, at)
            return (as_json(key[1]), key.end()) if key else ("", at)
        if not (match := self._lexeme.match(text, at)):
            return "", at
        quote, word, mark = match.groups()
        if quote:
            self._closer = quote
            return '"', match.end()
        if word:
            self.is_done, word = not self._open, word.translate(self._restore)
            word = word if self._wants_key else _WORDS.get(word, word)
            is_value = word in _WORDS.values() or _NUMBER.match(word)
            return word if is_value and not self._wants_key else as_json(word), match.end()
        if mark in "[{":
            self._open.append(mark)
        elif mark in "]}":
            del self._open[-1:]
            self.is_done = not self._open
        if not mark.isspace():
            self._wants_key = mark in "{," and self._open[-1:] == ["{"]
        return mark if self._open or self.is_done else "", match.end()

    def _in_string(self, text: str, at: int) -> tuple[str, int]:
        closer = self._closer
        if text.startswith(closer, at):
            self._closer, self.is_done = "", not self._open
            return '"', at + len(closer)
        if not self._quote:
            match = _IN_STRING[closer].match(text, at)
            assert match
            return _TO_MEND.sub(_mended, match[0].translate(self._restore)), match.end()
        if (end := text.find(closer, at)) < 0:
            starts = range(max(at, len(text) - len(closer)), len(text))
            end = next((i for i in starts if closer.startswith(text[i:])), len(text))
        return as_json(text[at:end].translate(self._restore))[1:-1], end


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _mended(match: re.Match[str]) -> str:
    """What Python's strings may hold, and JSON's may not."""
    text = match[0]
    if text[1:2] in tuple('"\\/bfnrt') or len(text) == 6:
        return text
    own = chr(int(text[2:], 16)) if len(text) > 2 else {"\\'": "'", "\\\n": ""}.get(text, text)
    return json.dumps(own)[1:-1]
