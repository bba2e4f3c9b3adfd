"""The form that an answer must take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwire.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class Guide:
    """Exactly one of a JSON Schema (a dict, or JSON text), a regular expression and a choice."""

    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.choice, str):
            raise RequestError("a guide's choice is a list of strings")
        object.__setattr__(self, "choice", tuple(self.choice or ()))
        if (self.json_schema is not None) + (self.regex is not None) + bool(self.choice) != 1:
            raise RequestError("a guide needs exactly one of json_schema, regex and choice")
        if not isinstance(self.json_schema, str | None):
            try:
                text = json.dumps(self.json_schema)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"json_schema cannot be written as JSON: {error}") from None
            object.__setattr__(self, "json_schema", text)


@dataclass(frozen=True)
class Grammar:
    """Made by the verifier, for an answer with reasoning or tool calls. No client can send one."""

    lark: str  # in llguidance's dialect
