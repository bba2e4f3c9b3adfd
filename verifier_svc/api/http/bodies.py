"""OpenAI's request bodies, as our requests. A field that is not known here is refused by name."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from draftwire.errors import RequestError
from draftwire.protocol.generation import Message, Request
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling
from verifier_svc.limits import Limits

T = TypeVar("T")
# An error for every item of a long list would take seconds to collect.
List = Annotated[list[T], Field(fail_fast=True)]
MOST_FIELDS = 256  # of one object, for the same reason

UNIONS = {
    "prompt": "a string, a list of token ids, or a list of either",
    "stop": "a string or a list of strings",
}


class FieldError(RequestError):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(f"{param}: {message}")


class _Object(BaseModel):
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


class StreamOptions(_Object):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class NamedSchema(_Object):
    IGNORED = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def guide(self) -> Guide | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("response_format", "json_schema must be both its type and a field")
        if self.json_schema:
            return Guide(json_schema=self.json_schema.definition)
        return Guide(json_schema={"type": "object"}) if self.type == "json_object" else None


class GuideFields(_Object):
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: List[str] = []


class Body(_Object):
    """What both endpoints take."""

    IGNORED = frozenset(
        {"metadata", "safety_identifier", "service_tier", "store", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"parallel_tool_calls"}
    )

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: str | List[str] = []
    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: float = Sampling.presence_penalty
    frequency_penalty: float = Sampling.frequency_penalty
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], float], Field(fail_fast=True)
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Any = None
    # These are not OpenAI's.
    top_k: int = Sampling.top_k
    min_p: float = Sampling.min_p
    repetition_penalty: float = Sampling.repetition_penalty
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: List[int] = []
    guide: GuideFields | None = None
    cache_salt: str = ""

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> Self:
        try:
            fields = from_json(data.decode("utf-8-sig"))
        except ValueError as error:
            raise RequestError(f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(fields, dict):
            raise RequestError("the body must be a JSON object")
        limits.require("messages", _count_parts(fields.get("messages")), "max_messages")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _field_error(error) from None

    def requests(self, limits: Limits) -> list[Request]:
        raise NotImplementedError

    def _request(self, prompt: Any, max_tokens: int | None, logprobs: int | None) -> Request:
        guide = self.response_format.guide()
        if guide and self.guide:
            raise FieldError("guide", "it cannot be combined with response_format")
        return Request(
            prompt,
            max_tokens=max_tokens,
            sampling=Sampling(
                temperature=self.temperature,
                top_k=0 if self.top_k == -1 else self.top_k,  # as other servers write "off"
                top_p=self.top_p or math.ulp(0),  # 0 keeps the likeliest token
                min_p=self.min_p,
                seed=None if self.seed is None else self.seed % 2**64,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias,
            ),
            stop=[*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)],
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            samples=self.n,
            guide=Guide(**vars(self.guide)) if self.guide else guide,
            cache_salt=self.cache_salt,
            prediction=_predicted_text(self.prediction),
        )


class TextPart(_Object):
    type: Literal["text"]
    text: str


class ChatMessage(_Object):
    IGNORED = frozenset({"annotations", "parsed"})  # of an answer that is sent back whole
    INERT = MappingProxyType({"tool_calls": [[]]})

    role: Literal["system", "developer", "user", "assistant"]
    content: List[TextPart] = []

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role, "\n".join(part.text for part in self.content))


class ChatBody(Body):
    INERT = MappingProxyType(
        {
            "tools": [[]],
            "tool_choice": ["none", "auto"],
            "functions": [[]],
            "function_call": ["none", "auto"],
            "modalities": [["text"]],
        }
    )

    messages: Annotated[List[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0

    def requests(self, limits: Limits) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "it needs logprobs to be true")
        messages = [message.message() for message in self.messages]
        logprobs = self.top_logprobs if self.logprobs else None
        return [self._request(messages, self.max_completion_tokens or self.max_tokens, logprobs)]


class CompletionBody(Body):
    INERT = MappingProxyType({"echo": [False], "suffix": [""]})

    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: int | bool = False
    best_of: int | None = None

    def requests(self, limits: Limits) -> list[Request]:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of", "this field is not supported, unless it equals n")
        max_tokens = max(16, self.min_tokens) if self.max_tokens is None else self.max_tokens
        logprobs = None if self.logprobs is False else int(self.logprobs)
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = self.prompt
        limits.require("n times the prompts", len(prompts) * self.n, "max_samples")
        return [self._request(each, max_tokens, logprobs) for each in prompts]


def _predicted_text(prediction: object) -> str:
    """It cannot change the answer, so a form that is not known here is ignored."""
    match prediction:
        case str(text) | {"content": str(text)}:
            return text
        case {"content": list(parts)}:
            texts = (each.get("text") for each in parts if isinstance(each, dict))
            return "".join(each for each in texts if isinstance(each, str))
    return ""


def _count_parts(messages: object) -> int:
    """Before they are validated, which is slow. A message counts once for each of its parts."""
    if not isinstance(messages, list):
        return 0
    contents = (each.get("content") for each in messages if isinstance(each, dict))
    return len(messages) + sum(len(each[1:]) for each in contents if isinstance(each, list))


def _field_error(error: ValidationError) -> FieldError:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    if path[0] in UNIONS and first["type"] not in ("missing", "extra_forbidden"):
        return FieldError(path[0], f"it must be {UNIONS[path[0]]}")
    # A location also names the member of a union that was tried.
    path = [part for part in path if part not in ("str", "int")]
    unknown = first["type"] == "extra_forbidden"
    return FieldError(".".join(path), "this field is not supported" if unknown else first["msg"])
