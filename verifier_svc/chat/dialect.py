"""Finds out what a chat template does with tools, by giving it a trial conversation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from draftwire.errors import RequestError, StartupError
from verifier_svc.chat.formats import load_format
from verifier_svc.chat.template import ChatTemplate, Json
from verifier_svc.settings import ToolFormat

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
_NAME = "trial_tool"
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = {"role": "user", "content": "trial question"}
_IDS = ("trial0001", "trial0002")
_RESULT = "trial result"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What the template shows by itself. The rest is written into the messages for it."""

    format: ToolFormat = ToolFormat.JSON
    shows_system: bool
    shows_tools: bool = False
    shows_calls: bool = False
    shows_parallel_calls: bool = False
    shows_results: bool = False
    takes_text_with_calls: bool = True


def find_dialects(
    template: ChatTemplate, asked: ToolFormat | None
) -> tuple[Dialect, Dialect | None]:
    """The dialect that we can both read and write, and the template's own if that is another."""
    system = {"role": "system", "content": "trial system"}
    generic = Dialect(shows_system=system["content"] in _render(template, [system, _QUESTION]))
    listing, history = _render(template, [_QUESTION], _TOOLS), _history(template, 1)
    own = replace(
        generic,
        shows_tools=_NAME in listing,
        shows_calls="value_trial0001" in history,
        shows_parallel_calls="value_trial0002" in _history(template, 2),
        shows_results=_RESULT in history,
        takes_text_with_calls=bool(_history(template, 1, "trial text")),
    )
    is_whole = own.shows_tools and own.shows_calls
    found = next((each for each in ToolFormat if is_whole and _writes(each, history)), None)
    if asked not in (None, ToolFormat.JSON) and not is_whole:
        raise StartupError(
            f"--tool-format {asked} needs a chat template that shows tools and their calls,"
            " and this one does not: give --chat-template"
        )
    if asked not in (None, ToolFormat.JSON) or (found and asked in (None, found)):
        return replace(own, format=asked or found or own.format), None
    # SmolLM3's asks for calls in JSON, and leaves them out of the history.
    trigger = load_format(ToolFormat.JSON).layout.trigger
    if own.shows_tools and not own.shows_calls and trigger in listing:
        return own, None
    return generic, own if is_whole and not asked else None


def _writes(name: ToolFormat, history: str) -> bool:
    """Whether the trial call starts as in this format, white space apart."""
    layout = load_format(name).layout
    starts = (way.partition("$arguments")[0] for way in layout.calls)
    written = (layout.write(each, name=_NAME, id=_IDS[0]) for each in starts)
    return any("".join(each.split()) in "".join(history.split()) for each in written)


def _history(template: ChatTemplate, count: int, content: str = "") -> str:
    """What follows the question, with so many calls and their results."""
    calls, results = [], []
    for each in _IDS[:count]:
        function = {"name": _NAME, "arguments": {"x": f"value_{each}"}}
        calls.append({"id": each, "type": "function", "function": function})
        results.append({"role": "tool", "content": _RESULT, "tool_call_id": each, "name": _NAME})
    answer = {"role": "assistant", "content": content, "tool_calls": calls}
    text = _render(template, [_QUESTION, answer, *results], _TOOLS)
    return text.rpartition(_QUESTION["content"])[2]


def _render(template: ChatTemplate, messages: Sequence[Json], tools: Sequence[Json] = ()) -> str:
    with suppress(RequestError):
        return template.render(messages, tools)
    return ""
