"""Splits an answer into reasoning, text and tool calls, a token at a time.

So the result cannot depend on how steps grouped the tokens. transformers' parser runs twice: here
it only finds where each region starts and ends, and `calls` then gives it a call's whole text.
That keeps the text of a call that does not parse.
"""

import re
from enum import Enum, auto
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from draftwire.protocol.tools import ToolCall
from verifier_svc.chat.calls import BREAK, CALLS, CallParser
from verifier_svc.chat.delimiters import Delimiters, any_of
from verifier_svc.chat.template import Json
from verifier_svc.engine.text import Piece, Reader, TextStream

REASONING = ("reasoning_content", "thinking", "reasoning")  # its names in response templates
_WHOLE_STRINGS = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+')
_LEADING_SPACE = re.compile(r"\A(?:\s*\n| +)")  # an indent on the first line of text stays


class Phase(Enum):
    START = auto()
    REASONING = auto()
    REASONED = auto()
    TEXT = auto()


class Regions:
    """A response template that gives each region's raw text."""

    def __init__(self, template: Json, delimiters: Delimiters, *, with_calls: bool) -> None:
        fields, spec = dict[str, Json](), load_response_template(template)
        self.delimiters = delimiters
        self.reasoning_openers, self.call_closers = list[str](), list[str]()
        for name, field in spec.fields.items():
            given = template["fields"][name].items()
            bounds = {key: value for key, value in given if key.startswith(("open", "close"))}
            raw = {"content_args": {"strip": False}, "transform": "{content}"}
            if name in REASONING:
                self.reasoning_openers = field.open_literals or []
            if name != CALLS:
                fields[name] = bounds | raw
            elif with_calls:
                self.call_closers = field.close_literals or []
                fields[name] = raw | _capturing(field.open_re, field.close_re)
        if not spec.implicit:  # or else what lies between regions would be lost
            fields["leftover"] = {}
        anchor = {key: value for key, value in template.items() if key.startswith("start_anchor")}
        self.template = load_response_template(anchor | {"fields": fields})
        words = [*delimiters.tokens, *self.reasoning_openers, *self.call_closers]
        self.words, self.longest = any_of(words), max(map(len, words), default=0)


class ResponseReader(Reader):
    def __init__(
        self,
        stream: TextStream,
        regions: Regions,
        calls: CallParser | None,
        prompt: tuple[str, str],
        gap: str | None = None,
    ) -> None:
        """`prompt` is its text before any message that the answer continues, and that message.

        With a guide, all of the text counts, so only the `gap` after the reasoning is dropped.
        """
        super().__init__(stream)
        self._regions, self._call_parser, self._gap = regions, calls, gap
        self.phase = Phase.START
        self.is_in_call = self._has_reasoned = self._was_reasoning = self._follows_region = False
        self._text, self._reasoning, self._calls = "", "", list[ToolCall]()  # of this token
        self._text_space = self._reasoning_space = ""  # held until more follows
        self._call = ""  # the last line of an open call
        self._tail = ""  # the last characters that the parser got
        self._parser = ResponseParser(regions.template, prefix=prompt[0])
        self._handle(self._parser.initial_events)
        self._feed(prompt[1])
        self._take()
        self._text_space = self._reasoning_space = ""
        self._was_reasoning, self.has_calls = False, False

    def read(self, token: int | None, *, is_last: bool) -> Piece:
        was_reasoning = self.phase is Phase.REASONING
        if token in self._regions.delimiters.texts:
            self._feed_spelled(self._stream.flush())
            word = self._regions.delimiters.texts[token]
            self._feed(word[:-1] + BREAK * self._is_text(word, is_token=True) + word[-1])
        elif token is not None:
            self._feed_spelled(self._stream.push(token))
        self.reasoning_tokens += token is not None and (
            was_reasoning or self.phase is Phase.REASONING
        )
        if is_last:
            self._feed_spelled(self._stream.flush())
            self._handle(self._parser.finalize()[1])
            if not self.has_calls:
                self._text += self._trimmed(self._text_space)
        return self._take()

    def _take(self) -> Piece:
        piece = Piece(self._text, self._reasoning, tuple(self._calls))
        self._text, self._reasoning, self._calls = "", "", []
        return piece

    def _feed_spelled(self, text: str) -> None:
        """Text of ordinary tokens. It is cut wherever it completes the spelling of a delimiter."""
        while text and (found := self._completed_word(text)):
            word, end = found
            self._feed(text[: end - 1])
            self._feed(BREAK * self._is_text(word, is_token=False) + text[end - 1])
            text = text[end:]
        self._feed(text)

    def _completed_word(self, text: str) -> tuple[str, int] | None:
        old = len(self._tail)
        matches = self._regions.words.finditer(self._tail + text)
        return next(((each[0], each.end() - old) for each in matches if each.end() > old), None)

    def _is_text(self, word: str, *, is_token: bool) -> bool:
        """Whether a delimiter is only being quoted."""
        regions, calls = self._regions, self._call_parser
        if not is_token and word in regions.delimiters.tokens:
            return True
        if word in regions.reasoning_openers:
            return self.phase is Phase.TEXT if is_token else self.phase is not Phase.START
        is_json = word in regions.call_closers and calls and calls.has_json_strings
        return bool(is_json) and not _WHOLE_STRINGS.fullmatch(self._call)

    def _feed(self, text: str) -> None:
        if text:
            self._tail = (self._tail + text)[-self._regions.longest - 1 :]
            self._handle(self._parser.feed(text))

    def _handle(self, events: list[Json]) -> None:
        for event in events:
            kind, field, text = event["type"], event["field"], event.get("text", "")
            if field == CALLS:
                self._call = (self._call + text).rpartition("\n")[2] if text else ""
                self.is_in_call = kind != "region_close"
                if not self.is_in_call:
                    self._add_calls(*event["value"])
            elif field in REASONING:
                self.phase = Phase.REASONED if kind == "region_close" else Phase.REASONING
                self._follows_region = self._was_reasoning = True
                if kind == "region_open" and self._has_reasoned:
                    self._reasoning_space = "\n"
                self._add_reasoning(text.replace(BREAK, ""))
            else:
                self._add_text(text.replace(BREAK, ""))

    def _add_calls(self, *parts: str) -> None:
        assert self._call_parser, "without one, no region is a call"
        if calls := self._call_parser.parse(*parts):
            self._calls += calls
            self.has_calls = self._follows_region = True
        else:
            self._add_text("".join(parts).replace(BREAK, ""))

    def _add_reasoning(self, text: str) -> None:
        text, self._reasoning_space = _without_last_space(self._reasoning_space + text)
        self._reasoning += text if self._has_reasoned else text.lstrip()
        self._has_reasoned |= bool(text)

    def _add_text(self, text: str) -> None:
        """White space waits while it may turn out to stand beside a call or the reasoning."""
        text, self._text_space = _without_last_space(self._text_space + text)
        if text:
            self._text += self._trimmed(text)
            self.phase = Phase.TEXT
        if self.phase is Phase.TEXT and not self._call_parser:
            self._text, self._text_space = self._text + self._text_space, ""

    def _trimmed(self, text: str) -> str:
        if self.phase is Phase.TEXT or not self._follows_region:
            return text
        if self._gap is None:
            return _LEADING_SPACE.sub("", text)
        return text.removeprefix(self._gap) if self._was_reasoning else text


def _without_last_space(text: str) -> tuple[str, str]:
    start = text.rstrip()
    return start, text[len(start) :]


def _capturing(opener: Any, closer: Any) -> Json:
    """A field whose value is its opening, body and closing. The answer's end closes with none."""
    field: Json = {
        "open_pattern": f"(?P<opening>{opener.pattern})(?P<closing>)",
        "transform": ["{opening}", "{content}", "{closing}"],
    }
    return field | {"close_pattern": f"(?P<closing>{closer.pattern})"} if closer else field
