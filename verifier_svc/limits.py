"""How large a request may be. Each field is the option of the same name."""

import json
from contextlib import suppress
from dataclasses import dataclass

from draftwire.errors import RequestError
from draftwire.protocol.generation import Request
from draftwire.sampling.guide import Guide
from draftwire.settings import require_range

SALT_LENGTH = 1024


@dataclass(frozen=True)
class Limits:
    max_queue: int = 1024
    max_request_bytes: int = 4 << 20
    max_prompt_tokens: int | None = None
    max_messages: int = 4096
    max_samples: int = 128
    max_logprobs: int = 20
    max_stops: int = 64
    max_stop_length: int = 1024
    max_listed_tokens: int = 1024
    max_guide_length: int = 1 << 20
    max_schema_depth: int = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_off = name in ("max_queue", "max_logprobs", "max_stops", "max_guide_length")
            require_range(_option(name), value, 0 if may_be_off else 1)

    def require(self, what: str, amount: int, name: str) -> None:
        if (limit := getattr(self, name)) is not None and amount > limit:
            raise RequestError(f"{what} must be at most {limit} ({_option(name)}), not {amount}")

    def check(self, request: Request) -> None:
        """All but the prompt, and the count of samples, which is taken over a whole call."""
        self.require("logprobs", request.logprobs or 0, "max_logprobs")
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

    def _check_guide(self, guide: Guide) -> None:
        length = len(guide.json_schema or guide.regex or "|".join(guide.choice))
        self.require("the length of a guide", length, "max_guide_length")
        if isinstance(guide.json_schema, str):
            try:
                with suppress(ValueError):  # the compiler says what is wrong with it
                    depth = _depth(json.loads(guide.json_schema))
                    self.require("the nesting of a schema", depth, "max_schema_depth")
            except RecursionError:
                raise RequestError("the schema nests far beyond --max-schema-depth") from None


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _depth(value: object) -> int:
    """Of objects and arrays."""
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        groups = (each.values() if isinstance(each, dict) else each for each in nested)
        depth, level = depth + 1, [item for group in groups for item in group]
    return depth
