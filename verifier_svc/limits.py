"""How large a request may be."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from draftwire.errors import RequestError
from draftwire.protocol.generation import Request
from draftwire.sampling.guide import Guide
from draftwire.settings import Option, flag, require_ranges

SALT_LENGTH = 1024


@dataclass(frozen=True)
class Limits:
    max_queue: Annotated[int, Option("The most samples that wait beyond --max-batch.", 0)] = 1024
    max_request_bytes: Annotated[int, Option("The largest gRPC message or HTTP body.", 1)] = 4 << 20
    max_response_bytes: Annotated[
        int, Option("The largest HTTP reply that is not streamed.", 1, 1 << 40)
    ] = 256 << 20
    max_prompt_tokens: Annotated[
        int | None, Option("The longest prompt. By default, what the context holds.", 1)
    ] = None
    max_prediction_tokens: Annotated[int, Option("A longer prediction is ignored.", 0)] = 32768
    max_messages: Annotated[int, Option("The most messages in a conversation.", 1)] = 4096
    max_samples: Annotated[int, Option("The most answers to a request.", 1)] = 128
    max_logprobs: Annotated[int, Option("The most alternatives beside a token.", 0)] = 20
    max_stops: Annotated[int, Option("The most stop strings.", 0)] = 64
    max_stop_length: Annotated[int, Option("The most characters in a stop string.", 1)] = 1024
    max_listed_tokens: Annotated[
        int, Option("The most tokens in logit_bias, and in stop_token_ids.", 1)
    ] = 1024
    max_guide_length: Annotated[
        int, Option("The most characters in a schema, a regex or all choices.", 0)
    ] = 1 << 20
    max_tools: Annotated[int, Option("The most tools in a request.", 0)] = 512
    max_tool_length: Annotated[
        int, Option("The most characters in a tool's description and schema together.", 1)
    ] = 1 << 17
    max_schema_depth: Annotated[
        int, Option("The deepest nesting of a schema's objects and arrays.", 1)
    ] = 64

    def __post_init__(self) -> None:
        require_ranges(self)

    def require(self, what: str, amount: int, name: str) -> None:
        if (limit := getattr(self, name)) is not None and amount > limit:
            raise RequestError(f"{what} must be at most {limit} ({flag(name)}), not {amount}")

    def check(self, request: Request) -> None:
        """All but the prompt, and the count of samples, which is taken over a whole call."""
        self.require("logprobs", request.logprobs or 0, "max_logprobs")
        self.require("prompt_logprobs", request.prompt_logprobs or 0, "max_logprobs")
        self.require("the number of stop strings", len(request.stop), "max_stops")
        longest = max(map(len, request.stop), default=0)
        self.require("the length of a stop string", longest, "max_stop_length")
        if len(request.cache_salt) > SALT_LENGTH:
            raise RequestError(f"cache_salt must have at most {SALT_LENGTH} characters")
        self.require(
            "the length of stop_token_ids", len(request.stop_token_ids), "max_listed_tokens"
        )
        self.require(
            "the size of logit_bias", len(request.sampling.logit_bias), "max_listed_tokens"
        )
        if request.guide:
            self._check_guide(request.guide)
        self.require("the number of tools", len(request.tools), "max_tools")
        for tool in request.tools:
            name, length = f"{tool.name!r:.140}", len(tool.description) + len(tool.parameters)
            self.require(f"tools: the length of {name}", length, "max_tool_length")
            self._check_depth(f"tools: the nesting of {name}", str(tool.parameters))

    def _check_guide(self, guide: Guide) -> None:
        length = len(guide.json_schema or guide.regex or "|".join(guide.choice))
        self.require("the length of a guide", length, "max_guide_length")
        if isinstance(guide.json_schema, str):
            self._check_depth("the nesting of a schema", guide.json_schema)

    def _check_depth(self, what: str, schema: str) -> None:
        try:
            with suppress(ValueError):  # its reader says what is wrong with it
                self.require(what, _depth(json.loads(schema)), "max_schema_depth")
        except RecursionError:
            raise RequestError(f"{what} is far beyond --max-schema-depth") from None


def require_tokens(field: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"token id {token} in {field} is outside the vocabulary of {vocab_size}"
            )


def _depth(value: object) -> int:
    """Of objects and arrays."""
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        groups = (each.values() if isinstance(each, dict) else each for each in nested)
        depth, level = depth + 1, [item for group in groups for item in group]
    return depth
