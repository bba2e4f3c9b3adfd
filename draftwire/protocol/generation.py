"""What a client sends and receives; proto/draftwire/v1/generation.proto is the reference."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import Any, Literal, get_args

from draftwire.errors import require
from draftwire.protocol.tools import Tool, ToolCall, ToolChoice, json_text
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling

FinishReason = Literal["stop", "length", "tool_calls"]

INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Message:
    """An assistant's may have `reasoning` and `tool_calls`, and a tool's has a `tool_call_id`."""

    role: str
    content: str
    _: KW_ONLY
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tool_calls", tuple(self.tool_calls or ()))


@dataclass(frozen=True)
class Request:
    """`prompt` is text to continue, a conversation for the chat template, or token ids."""

    prompt: str | Sequence[Message] | Sequence[int]
    _: KW_ONLY
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    plain: bool = False
    return_prompt_token_ids: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None
    samples: int = 1
    guide: Guide | None = None
    cache_salt: str = field(default="", repr=False)
    profile: bool = False
    resume: Sequence[Sequence[int]] = ()  # for each sample, its tokens from a stream that broke
    prediction: str = ""  # a text that much of the answer is expected to equal
    prompt_logprobs: int | None = None
    # The rest are for a conversation.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice | Tool = "auto"  # a Tool is the one that must be called
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: str | Mapping[str, Any] = ""  # kept as JSON text
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        object.__setattr__(self, "stop", stops)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "resume", tuple(map(tuple, self.resume or ())))
        object.__setattr__(self, "tools", tuple(self.tools or ()))
        variables = json_text("chat_template_kwargs", self.chat_template_kwargs or "")
        object.__setattr__(self, "chat_template_kwargs", variables)
        for each in self.tools:
            require("each of tools", type(each).__name__, isinstance(each, Tool), "a Tool")
        is_known = isinstance(self.tool_choice, Tool) or self.tool_choice in get_args(ToolChoice)
        require("tool_choice", self.tool_choice, is_known, "auto, none, required or a Tool")
        count = len(self.resume)
        require("the length of resume", count, count in (0, self.samples), "the number of samples")
        require("guide", type(self.guide).__name__, isinstance(self.guide, Guide | None), "a Guide")
        require("the length of a stop string", 0, all(stops), "at least 1")
        for name, value, low, high in (
            ("max_tokens", self.max_tokens, 1, INT32_MAX),
            ("min_tokens", self.min_tokens, 0, self.max_tokens or INT32_MAX),
            ("logprobs", self.logprobs, 0, INT32_MAX),
            ("prompt_logprobs", self.prompt_logprobs, 0, INT32_MAX),
            ("samples", self.samples, 1, INT32_MAX),
        ):
            require(name, value, value is None or low <= value <= high, f"from {low} to {high}")

    @property
    def is_chat(self) -> bool:
        return bool(self.prompt) and isinstance(self.prompt[0], Message)


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Counts of one answer. Add them up to get a whole run's acceptance length."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    steps: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafted_steps: int = 0
    cached_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + vars(other)[name] for name, count in vars(self).items()})

    @property
    def acceptance_length(self) -> float | None:
        """Tokens per step that had a draft, or None if no step had one."""
        return 1 + self.accepted_tokens / self.drafted_steps if self.drafted_steps else None


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Where an answer's time went after its first tokens. Profiles add up, as usages do."""

    draft_seconds: float = 0.0
    wire_seconds: float = 0.0
    forward_seconds: float = 0.0
    verify_seconds: float = 0.0
    early_steps: int = 0
    accepted_by_depth: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "accepted_by_depth", tuple(self.accepted_by_depth))

    def __add__(self, other: "Profile") -> "Profile":
        sums = {name: value + vars(other)[name] for name, value in vars(self).items()}
        depths = zip_longest(self.accepted_by_depth, other.accepted_by_depth, fillvalue=0)
        sums["accepted_by_depth"] = map(sum, depths)
        return Profile(**sums)


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token's chance under the model itself. `piece` may be part of a UTF-8 character."""

    token_id: int
    logprob: float
    piece: bytes
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of an answer. Only the last has a finish reason, usage, profile and prompt ids.

    Only the first has the prompt's logprobs. Each tool call comes whole.
    """

    text: str
    token_ids: tuple[int, ...]
    from_draft: bool = False
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    prompt_token_ids: tuple[int, ...] = ()
    sample_index: int = 0
    logprobs: tuple[Logprob, ...] = ()
    profile: Profile | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer."""

    text: str
    token_ids: tuple[int, ...]
    prompt_token_ids: tuple[int, ...]
    finish_reason: FinishReason
    usage: Usage
    logprobs: tuple[Logprob, ...] = ()
    profile: Profile | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()

    @property
    def message(self) -> Message:
        """The answer as the next message of its conversation."""
        return Message("assistant", self.text, reasoning=self.reasoning, tool_calls=self.tool_calls)

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> "Completion":
        """Puts together all the chunks of one finished sample."""
        if len({chunk.sample_index for chunk in chunks}) > 1:
            raise ValueError("the chunks are of several samples: use join_all")
        last = chunks[-1] if chunks else None
        if last is None or last.finish_reason is None or last.usage is None:
            raise ValueError("the stream has not finished")
        return cls(
            text="".join(chunk.text for chunk in chunks),
            token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
            prompt_token_ids=last.prompt_token_ids,
            finish_reason=last.finish_reason,
            usage=last.usage,
            logprobs=tuple(each for chunk in chunks for each in chunk.logprobs),
            profile=last.profile,
            reasoning="".join(chunk.reasoning for chunk in chunks),
            tool_calls=tuple(each for chunk in chunks for each in chunk.tool_calls),
            prompt_logprobs=chunks[0].prompt_logprobs,
        )

    @classmethod
    def join_all(cls, chunks: Iterable[Chunk]) -> list["Completion"]:
        """The samples of a finished stream, in order."""
        index = attrgetter("sample_index")
        return [cls.join(list(own)) for _, own in groupby(sorted(chunks, key=index), index)]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    vocab_size: int
    max_context: int
    eos_token_ids: tuple[int, ...]
    has_chat_template: bool
    fingerprint: str = field(default="", compare=False)  # tells models apart by their weights
    drafters: int = field(default=0, compare=False)  # attached when it was asked
