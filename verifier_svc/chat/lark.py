"""Writes a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Iterable

from llguidance import regex_to_lark

from draftwire.sampling.grammar.schema import Schema, spaced
from verifier_svc.chat.delimiters import Delimiters
from verifier_svc.limits import Limits


class Lark:
    """Most methods give an expression, for use in another."""

    def __init__(self, delimiters: Delimiters, limits: Limits) -> None:
        self._delimiters, self._limits = delimiters, limits
        self._lines, self._length = ["TEXT: /(?s:.+)/"], 0
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        self.define("start", start)
        return "\n".join(self._lines)

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def count(self, length: int) -> None:
        """Towards the limit on the grammar's length."""
        self._length += length
        self._limits.require("the length of the grammar", self._length, "max_guide_length")

    def define(self, head: str, body: str) -> None:
        self.count(len(body))
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        """Equal bodies share a rule."""
        if (body, options) not in self._names:
            self._names[body, options] = name = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(spaced(schema))}")

    def markup(self, text: str) -> str:
        """Its delimiters are tokens, where the vocabulary has them."""
        return " ".join(map(_part, self._delimiters.split(text))) or literal("")

    def text(self, *, without: Iterable[int] | None = None) -> str:
        """Any text, or none. It has no delimiter token, or else all but those left `without`."""
        return f"{self._with_added_tokens(without)} TEXT?"

    def text_until(self, end: str, *, keeps_delimiters: bool = False) -> str:
        """Any text up to the first `end`, and that."""
        first, *rest = self._delimiters.split(end)
        if isinstance(first, int):
            start = f"{self.text(without=[first] if keeps_delimiters else None)} {_part(first)}"
        else:
            last = self.rule(f"/(?s:.*)/ {literal(first)}", "[lazy]")
            start = f"{self._with_added_tokens([] if keeps_delimiters else None)} {last}"
        return " ".join([start, *map(_part, rest)])

    def _with_added_tokens(self, without: Iterable[int] | None) -> str:
        barred = {*(self._delimiters.texts if without is None else without)}
        tokens = ",".join(str(each) for each in self._delimiters.ordinary if each not in barred)
        return self.rule(f"(TEXT? <[{tokens}]>)*") if tokens else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern(regex: str) -> str:
    return f"/{regex_to_lark(regex, use_ascii='')}/" if regex else literal("")


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _part(part: int | str) -> str:
    return f"<[{part}]>" if isinstance(part, int) else literal(part)
