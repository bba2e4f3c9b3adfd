"""The tools that a request offers to the model, and the model's calls of them."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from draftwire.errors import RequestError

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON Schema of an object, as a dict or as JSON text. It is kept as text."""

    name: str
    description: str = ""
    parameters: str | Mapping[str, Any] = ""
    _: KW_ONLY
    strict: bool = False

    def __post_init__(self) -> None:
        text = json_text(f"the parameters of the tool {self.name!r:.80}", self.parameters)
        object.__setattr__(self, "parameters", text)


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


def json_text(what: str, value: object) -> str:
    """Text is taken to be JSON already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{what} cannot be written as JSON: {error}") from None


def json_object(what: str, text: object) -> dict[str, Any]:
    """No text at all is an empty object."""
    try:
        value = json.loads(str(text).strip() or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half a character
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{what} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object")
    return value
