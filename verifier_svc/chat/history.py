"""A conversation as its chat template takes it, with all that the template would leave out."""

import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import pairwise

from draftwire.protocol.generation import Message
from draftwire.protocol.tools import json_object
from verifier_svc.chat.dialect import Dialect
from verifier_svc.chat.formats import load_format
from verifier_svc.chat.template import Json

INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

If the request needs a tool, call it in this form:
<tool_call>
{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}
</tool_call>
If it needs no tool, answer in plain text."""
# Results are told in prose. A small model that is shown them in tags writes such tags itself.
RESULT = "The tool {name} returned: {content}"
AFTER_RESULTS = "Answer my request in plain text, unless it needs another tool."
_UNLISTED = ("type", "properties", "title", "$schema")


def as_json(messages: Sequence[Message]) -> list[Json]:
    """In the shape that transformers documents. Only what is set has a key."""
    described: list[Json] = []
    called: dict[str, str] = {}  # the names of tools, by the id of their call
    for index, message in enumerate(messages):
        calls = []
        for call in message.tool_calls:
            what = f"messages.{index}: the arguments of the call of {call.name!r:.140}"
            arguments = {} if call.arguments == "null" else json_object(what, call.arguments)
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
            called[call.id] = call.name
        optional = {
            "name": message.name or (message.role == "tool" and called.get(message.tool_call_id)),
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        described.append({"role": message.role, "content": message.content} | given)
    return described


def for_dialect(messages: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    if load_format(dialect.format).layout.short_ids:
        messages = [*map(_with_short_ids, messages)]
    if not dialect.shows_calls:
        messages = [*map(_with_calls_written, messages)]
    elif not dialect.shows_parallel_calls:
        messages = [*_call_by_call(messages)]
    elif not dialect.takes_text_with_calls:
        messages = [each | {"content": ""} if "tool_calls" in each else each for each in messages]
    if not dialect.shows_results:
        messages = [*_with_results_written(messages)]
    if tools and not dialect.shows_tools:
        messages = _with_instructions(messages, tools, "system" if dialect.shows_system else "user")
    return messages


def _with_short_ids(message: Json) -> Json:
    def shortened(holder: Json, key: str) -> Json:
        is_long = key in holder and len(holder[key]) != 9
        return holder | {key: sha256(holder[key].encode()).hexdigest()[:9]} if is_long else holder

    if "tool_calls" in message:
        return message | {"tool_calls": [shortened(each, "id") for each in message["tool_calls"]]}
    return shortened(message, "tool_call_id")


def _with_calls_written(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    calls = (f"<tool_call>\n{_dumps(e['function'])}\n</tool_call>" for e in message["tool_calls"])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"].rstrip(), *calls]))}


def _call_by_call(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a message of its own, before its result. Text gets one too."""
    waiting: list[Json] = []  # calls whose results have not come

    def take(calls: list[Json]) -> Iterator[Json]:
        for call in calls:
            waiting.remove(call)
            yield call

    for message in messages:
        if message["role"] == "tool":
            answered = message.get("tool_call_id")
            own = [each for each in waiting if each["tool_calls"][0]["id"] == answered]
            yield from take((own or waiting)[:1])
        else:
            yield from take(waiting[:])
        if "tool_calls" not in message:
            yield message
            continue
        bare = {"role": message["role"], "content": ""}
        if message["content"].strip():
            yield bare | {"content": message["content"]}
        first, *others = message["tool_calls"]
        waiting.append(message | bare | {"tool_calls": [first]})
        waiting += (bare | {"tool_calls": [each]} for each in others)
    yield from waiting


def _with_results_written(messages: list[Json]) -> Iterator[Json]:
    """Results and what the user then says become one message, since roles may have to alternate."""
    results: list[str] = []
    for message, following in pairwise([*messages, {"role": ""}]):
        if message["role"] == "tool":
            results.append(RESULT.format_map({"name": "call"} | message))
            if following["role"] in ("tool", "user"):
                continue
            message = {"role": "user", "content": AFTER_RESULTS}
        if results:
            message = message | {"content": "\n".join([*results, "", message["content"]])}
        results = []
        yield message


def _with_instructions(messages: list[Json], tools: list[Json], role: str) -> list[Json]:
    text = INSTRUCTIONS.format(tools="\n".join(_listed(each["function"]) for each in tools))
    first, *rest = messages
    if first["role"] not in ("system", role):
        return [{"role": role, "content": text}, *messages]
    parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
    return [first | {"content": "\n\n".join(parts)}, *rest]


def _listed(tool: Json) -> str:
    """Shown a whole schema, a small model copies "type" and "properties" into its arguments."""
    schema = tool["parameters"]
    rest = {k: v for k, v in schema.items() if v and k not in (*tool, *_UNLISTED)}
    return _dumps(tool | {"parameters": schema.get("properties", {})} | rest)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
