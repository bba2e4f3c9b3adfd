"""What a client sends and receives; proto/draftwire/v1/generation.proto is the reference."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from draftwire.errors import RequestError
from draftwire.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Request:
    """`prompt` is text to continue, a conversation for the chat template, or token ids."""

    prompt: str | Sequence[Message] | Sequence[int]
    _: KW_ONLY
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    plain: bool = False
    return_prompt_token_ids: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and not 1 <= self.max_tokens < 2**31:
            raise RequestError(f"max_tokens must be from 1 to 2**31 - 1, not {self.max_tokens}")


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Counts of one request. Add them up to get a whole run's acceptance length."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    steps: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafted_steps: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + vars(other)[name] for name, count in vars(self).items()})

    @property
    def acceptance_length(self) -> float | None:
        """Tokens per step that had a draft, or None if no step had one."""
        return 1 + self.accepted_tokens / self.drafted_steps if self.drafted_steps else None


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of an answer. Only the last has `finish_reason`, `usage` and the prompt's ids."""

    text: str
    token_ids: tuple[int, ...]
    from_draft: bool = False
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    prompt_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer."""

    text: str
    token_ids: tuple[int, ...]
    prompt_token_ids: tuple[int, ...]
    finish_reason: FinishReason
    usage: Usage

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> "Completion":
        """Puts together all the chunks of a finished stream."""
        last = chunks[-1] if chunks else None
        if last is None or last.finish_reason is None or last.usage is None:
            raise ValueError("the stream has not finished")
        return cls(
            text="".join(chunk.text for chunk in chunks),
            token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
            prompt_token_ids=last.prompt_token_ids,
            finish_reason=last.finish_reason,
            usage=last.usage,
        )
