"""Writes a grammar in llguidance's Lark syntax, for one tokenizer.

llguidance's lexer is greedy and never backtracks, and no regular expression matches a mark that is a
token of its own, such as `</think>`. The methods here take care of both.
"""

import json
from collections.abc import Iterable

from pd_engine.api.errors import too_large
from pd_engine.api.http import limits
from pd_engine.api.request import JsonObject
from pd_engine.api.text.formats import MARK, as_json
from pd_engine.api.text.tokenizer import Tokenizer

# The layout is fixed, because a model that may add whitespace can do so until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.+)/"


class LarkWriter:
    """Each method returns an expression, and adds the rules that the expression needs."""

    def __init__(self, tokenizer: Tokenizer, param: str, shown: Iterable[str] = ()) -> None:
        """`shown` are the marks that appear in the text even if they are special tokens."""
        self._param = param
        self._rules: dict[str, str] = {}
        self._size = 0
        # llguidance also takes an added token for a special one if it is spelt like a tag.
        self._marks = {
            spelling: token
            for spelling, token in tokenizer.added.items()
            if token in tokenizer.special or (spelling.startswith("<") and spelling.endswith(">"))
        }
        self._hidden = tokenizer.special - {self._marks.get(mark) for mark in shown}

    def grammar(self, start: str) -> str:
        self._count(start)
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        """A lazy rule is one lexeme, which ends as soon as it can and then wins over all others."""
        definition = ("[lazy]: " if lazy else ": ") + expression
        if definition not in self._rules:
            self._count(definition)
        return self._rules.setdefault(definition, f"r{len(self._rules)}")

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def markup(self, text: str) -> str:
        """Exactly `text`, with each mark as its own token if there is one."""
        parts, plain = [], ""
        for part in MARK.split(text):
            if part in self._marks:
                parts += [as_json(plain)] * bool(plain) + [f"<[{self._marks[part]}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(parts + [as_json(plain)] * bool(plain))

    def optional_token(self, marks: Iterable[str]) -> str:
        tokens = ",".join(str(self._marks[mark]) for mark in marks if mark in self._marks)
        return f"<[{tokens}]>?" if tokens else ""

    def opening(self, text: str) -> str:
        """The same as `markup`, perhaps on a new line, at a place where free text may begin instead."""
        if MARK.findall(text)[0] in self._marks:
            return f'"\\n"? {self.markup(text)}'
        return self.rule(f'"\\n"? {as_json(text)}', lazy=True)

    def text(self, without: Iterable[str]) -> str:
        """Any text. It may hold added tokens that show as text, except for the marks in `without`."""
        excluded = self._hidden | {self._marks.get(mark) for mark in without}
        tokens = ",".join(str(token) for token in self._marks.values() if token not in excluded)
        if not tokens:
            return self.rule(f"{_ANY_TEXT}?")
        return self.rule(f"({_ANY_TEXT}? <[{tokens}]>)* {_ANY_TEXT}?")

    def text_until(self, mark: str, without: Iterable[str] = ()) -> str:
        """Any text up to and including the first `mark`, whether that is one token or spelt out."""
        text = self.text([mark, *without])
        spelt = f"{text} {self.rule(f'{_ANY_TEXT}? {as_json(mark)}', lazy=True)}"
        return self.either(
            [spelt, f"{text} {self.markup(mark)}"] if mark in self._marks else [spelt]
        )

    def json(self, schema: JsonObject, *, lenient: bool = False) -> str:
        """With `lenient`, keywords that llguidance cannot enforce are ignored."""
        options = _LAYOUT | ({"lenient": True, "coerce_one_of": True} if lenient else {})
        written = json.dumps({**schema, "x-guidance": options}, separators=(",", ":"))
        return self.rule(f"%json {written}")

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > limits.SCHEMA_BYTES:
            raise too_large(self._param, f"the schemas take more than {limits.SCHEMA_BYTES} bytes")
