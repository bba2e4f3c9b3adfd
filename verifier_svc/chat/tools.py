"""Checks a request's tools, and reads their schemas."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from draftwire.errors import RequestError
from draftwire.protocol.generation import Request
from draftwire.protocol.tools import Tool, json_object

NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


def described_tools(request: Request) -> list[dict[str, Any]]:
    """As chat templates take them. A malformed one is refused by name."""
    described: dict[str, dict[str, Any]] = {}
    for tool in request.tools:
        with naming(tool):
            if not NAME.fullmatch(tool.name):
                raise RequestError("its name must be 1 to 128 letters, digits or any of _-.:/")
            if tool.name in described:
                raise RequestError("another tool has the same name")
            fields = {"name": tool.name, "description": tool.description}
            described[tool.name] = fields | {"parameters": _parameters(tool)}
    choice = request.tool_choice
    if isinstance(choice, Tool) and choice.name not in described:
        raise RequestError(f"tool_choice names {choice.name!r:.140}, which is not among tools")
    if choice == "required" and not described:
        raise RequestError("tool_choice is required, and there are no tools")
    return [{"type": "function", "function": each} for each in described.values()]


def callable_tools(request: Request) -> list[Tool]:
    choice = request.tool_choice
    if isinstance(choice, Tool):
        return [each for each in request.tools if each.name == choice.name]
    return [] if choice == "none" else [*request.tools]


def is_enforced(tool: Tool, request: Request) -> bool:
    """Whether a grammar holds its arguments to its schema."""
    return tool.strict or request.tool_choice != "auto"


@contextmanager
def naming(tool: Tool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"tools: {tool.name!r:.140}: {error}") from None


def _parameters(tool: Tool) -> dict[str, Any]:
    schema = json_object("its parameters", tool.parameters) or {"type": "object", "properties": {}}
    for keyword, empty in (("properties", dict), ("required", list)):
        if schema.get(keyword, ...) is None:  # as Go writes an empty one
            schema[keyword] = empty()
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type", "object") != "object":
        raise RequestError("its parameters must be a schema of the type object")
    if not (
        isinstance(properties, dict)
        and all(isinstance(each, dict | bool) for each in properties.values())
    ):
        raise RequestError("its properties must be an object of schemas")
    if not (isinstance(required, list) and all(isinstance(each, str) for each in required)):
        raise RequestError("its required must be a list of names")
    return schema
