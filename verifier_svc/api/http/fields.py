"""How a JSON body is read. A field that is not known is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from draftwire.errors import RequestError
from verifier_svc.limits import Limits

T = TypeVar("T")
# An error for every item of a long list would take seconds to collect.
List = Annotated[list[T], Field(fail_fast=True)]
MOST_FIELDS = 256  # of one object, for the same reason

UNIONS = {
    "prompt": "a string, a list of token ids, or a list of either",
    "stop": "a string or a list of strings",
    "tool_choice": 'auto, none, required or {"type": "function", "function": {"name": ...}}',
}


class FieldError(RequestError):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(f"{param}: {message}")


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # these cannot change the answer
    INERT: ClassVar[Mapping[str, list[object]]] = {}  # unsupported, but for values that do nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MOST_FIELDS:
            raise RequestError(f"an object of the body has over {MOST_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if name not in cls.IGNORED and value not in [None, *cls.INERT.get(name, [])]
        }


class Document(Object):
    """A whole body."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> Self:
        try:
            fields = from_json(data.decode("utf-8-sig"))
        except ValueError as error:
            raise RequestError(f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError("the body must be a JSON object")
        limits.require("messages", _count_parts(fields.get("messages")), "max_messages")
        if isinstance(tools := fields.get("tools"), list):
            limits.require("the number of tools", len(tools), "max_tools")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _field_error(error, fields) from None


def _count_parts(messages: object) -> int:
    """Before they are validated, which is slow. A message counts for its parts and its calls."""
    if not isinstance(messages, list):
        return 0
    count = len(messages)
    for message in (each for each in messages if isinstance(each, dict)):
        parts, calls = message.get("content"), message.get("tool_calls")
        count += len(parts[1:]) if isinstance(parts, list) else 0
        count += len(calls) if isinstance(calls, list) else 0
    return count


def _field_error(error: ValidationError, fields: dict[str, Any]) -> FieldError:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    if path[0] in UNIONS and first["type"] not in ("missing", "extra_forbidden"):
        return FieldError(path[0], f"it must be {UNIONS[path[0]]}")
    # A location also names the member of a union that was tried.
    path = [part for part in path if part not in ("str", "int")]
    unknown = first["type"] == "extra_forbidden"
    cause = "this field is not supported" if unknown else first["msg"]
    if path[0] == "tools" and path[1:]:
        match fields["tools"][int(path[1])]:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                cause += f", in the tool {name!r:.140}"
    return FieldError(".".join(path), cause)
