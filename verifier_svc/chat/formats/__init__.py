"""How each family of models writes reasoning and tool calls. Each file here is one format.

Its `template` is a response template of transformers, which reads an answer. Its `layout` says
how to write one, for a grammar.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any, Literal

from verifier_svc.settings import ToolFormat


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Calls are `trigger opening call (separator call)* closing`.

    In these, $name, $arguments and $id stand for a call's own, and $space for an optional space.
    """

    reasoning: Sequence[str] = ()  # what opens it, and what closes it
    gap: str = ""  # the white space after it
    answer: str = ""  # what opens the text
    trigger: str = ""  # with none, no text can come before a call
    opening: str = ""
    calls: Sequence[str]  # the ways to write one
    separator: str = ""  # with none, an answer has one call
    closing: str = ""
    arguments: Literal["json", "xml", "gemma"] = "json"
    short_ids: bool = False  # the chat template takes only ids of nine characters

    def write(self, way: str, **values: str) -> str:
        """An answer's first call, in one of the ways."""
        return Template(self.trigger + self.opening + way).substitute(values, space="")


@dataclass(frozen=True)
class Format:
    template: dict[str, Any]
    layout: Layout


@cache
def load_format(name: ToolFormat) -> Format:
    data = tomllib.loads((files(__name__) / f"{name}.toml").read_text("utf-8"))
    return Format(data["template"], Layout(**data["layout"]))
