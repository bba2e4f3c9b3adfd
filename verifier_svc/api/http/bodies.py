"""OpenAI's request bodies, as our requests."""

import math
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from draftwire.protocol.generation import Request
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling
from verifier_svc.api.http.conversation import ChatMessage, Conversation
from verifier_svc.api.http.fields import Document, FieldError, List, Object
from verifier_svc.limits import Limits


class StreamOptions(Object):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class NamedSchema(Object):
    IGNORED = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def guide(self) -> Guide | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("response_format", "json_schema must be both its type and a field")
        if self.json_schema:
            return Guide(json_schema=self.json_schema.definition)
        return Guide(json_schema={"type": "object"}) if self.type == "json_object" else None


class GuideFields(Object):
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: List[str] = Field(default_factory=list)


class Body(Document):
    """What both endpoints take."""

    IGNORED = frozenset(
        {"metadata", "safety_identifier", "service_tier", "store", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: str | List[str] = Field(default_factory=list)
    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: float = Sampling.presence_penalty
    frequency_penalty: float = Sampling.frequency_penalty
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], float], Field(fail_fast=True)
    ] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Any = None
    # These are not OpenAI's.
    top_k: int = Sampling.top_k
    min_p: float = Sampling.min_p
    repetition_penalty: float = Sampling.repetition_penalty
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: List[int] = Field(default_factory=list)
    guide: GuideFields | None = None
    cache_salt: str = ""

    def requests(self, limits: Limits) -> list[Request]:
        raise NotImplementedError

    def _request(self, **fields: Any) -> Request:
        guide = self.response_format.guide()
        if guide and self.guide:
            raise FieldError("guide", "it cannot be combined with response_format")
        return Request(
            **fields,
            sampling=Sampling(
                temperature=self.temperature,
                top_k=0 if self.top_k == -1 else self.top_k,  # as other servers write "off"
                top_p=self.top_p or math.ulp(0),  # 0 keeps the likeliest token
                min_p=self.min_p,
                seed=None if self.seed is None or self.seed == -1 else self.seed % 2**64,
                repetition_penalty=self.repetition_penalty,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                logit_bias=self.logit_bias,
            ),
            stop=[*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)],
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            samples=self.n,
            guide=Guide(**vars(self.guide)) if self.guide else guide,
            cache_salt=self.cache_salt,
            prediction=_predicted_text(self.prediction),
        )


class ChatBody(Body, Conversation):
    INERT = MappingProxyType(
        {
            "functions": [[]],
            "function_call": ["none", "auto"],
            "modalities": [["text"]],
        }
    )

    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0

    def requests(self, limits: Limits) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "it needs logprobs to be true")
        max_tokens = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return [self._request(max_tokens=max_tokens, logprobs=logprobs, **self.conversation())]


class CompletionBody(Body):
    IGNORED = Body.IGNORED | {"parallel_tool_calls"}
    INERT = MappingProxyType({"suffix": [""]})

    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: int | bool = False
    best_of: int | None = None
    echo: bool = False

    def requests(self, limits: Limits) -> list[Request]:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of", "this field is not supported, unless it equals n")
        max_tokens = max(16, self.min_tokens) if self.max_tokens is None else self.max_tokens
        if self.echo and not max_tokens:
            max_tokens = 1  # a prefill always gives a token, and the reply leaves it out
        logprobs = None if self.logprobs is False else int(self.logprobs)
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = self.prompt
        limits.require("n times the prompts", len(prompts) * self.n, "max_samples")
        scores = {"logprobs": logprobs, "prompt_logprobs": logprobs if self.echo else None}
        return [self._request(prompt=each, max_tokens=max_tokens, **scores) for each in prompts]


class TokenizeBody(Conversation):
    """As vLLM takes it: a prompt, or else a conversation."""

    messages: List[ChatMessage] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True

    def request(self) -> Request:
        if (self.prompt is None) != bool(self.messages):
            raise FieldError("prompt", "exactly one of prompt and messages is required")
        fields = self.conversation()
        return Request(**fields if self.messages else fields | {"prompt": self.prompt})


class DetokenizeBody(Document):
    tokens: List[int]


def _predicted_text(prediction: object) -> str:
    """It cannot change the answer, so a form that is not known here is ignored."""
    match prediction:
        case str(text) | {"content": str(text)}:
            return text
        case {"content": list(parts)}:
            texts = (each.get("text") for each in parts if isinstance(each, dict))
            return "".join(each for each in texts if isinstance(each, str))
    return ""
