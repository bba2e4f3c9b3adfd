"""Our answers, in OpenAI's shapes. A reply is made for one request, and streamed or given whole."""

import time
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from draftwire.protocol.generation import Chunk, Completion, Logprob, Request, Usage
from draftwire.protocol.tools import ToolCall

Json = dict[str, Any]
Part = Chunk | Completion
P = TypeVar("P", Chunk, Completion)

IMPOSSIBLE = -9999.0  # OpenAI's logprob where JSON cannot say -inf


class Reply(ABC):
    ID_PREFIX: str
    WHOLE: str
    PART: str

    def __init__(self, request_id: str, model: str, request: Request) -> None:
        """`request` is that of any of its prompts."""
        self._samples, self._logprobs = request.samples, request.logprobs is not None
        identity = f"{self.ID_PREFIX}-{request_id}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._usage = Usage()

    def whole(self, answers: Sequence[Completion]) -> Json:
        """But for the logprobs."""
        choices = [
            self._choice(index, answer) | self._whole_text(answer)
            for index, answer in enumerate(answers)
        ]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._counts()}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        """The event for a chunk, unless it has nothing to tell."""
        if self._has_news(chunk):
            choice = self._choice(chunk.sample_index, chunk) | {"logprobs": self.logprobs(chunk)}
            yield self._part(choice | self._part_text(chunk))

    def logprobs(self, chunk: Chunk) -> Json | None:
        """Each field is a list that the choice's next chunk continues, or null."""
        return self._scores(chunk.sample_index, chunk) if self._logprobs else None

    def last_part(self) -> Json:
        return self._head | {"object": self.PART, "choices": [], "usage": self._counts()}

    def _has_news(self, chunk: Chunk) -> bool:
        return bool(chunk.text or chunk.reasoning or chunk.logprobs or chunk.finish_reason)

    def _part(self, choice: Json) -> Json:
        return self._head | {"object": self.PART, "choices": [choice]}

    def _choice(self, index: int, part: Part) -> Json:
        if usage := part.usage:
            # A prompt counts once, however many samples it has.
            again = index % self._samples
            self._usage += replace(usage, prompt_tokens=0, cached_tokens=0) if again else usage
        return {"index": index, "finish_reason": part.finish_reason}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
                "reasoning_tokens": usage.reasoning_tokens,
            },
            # This is not OpenAI's.
            "speculation": {
                "steps": usage.steps,
                "drafted_steps": usage.drafted_steps,
                "draft_tokens": usage.draft_tokens,
                "accepted_tokens": usage.accepted_tokens,
            },
        }

    @abstractmethod
    def _whole_text(self, answer: Completion) -> Json: ...

    @abstractmethod
    def _part_text(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _scores(self, index: int, part: Chunk) -> Json: ...


class ChatReply(Reply):
    ID_PREFIX, WHOLE, PART = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, request: Request) -> None:
        super().__init__(request_id, model, request)
        self._has_tools = bool(request.tools)
        self._calls: dict[int, int] = {}  # how many each choice has had, once it has begun

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        # A choice opens with its role alone: the openai client would count logprobs there twice.
        if (index := chunk.sample_index) not in self._calls:
            self._calls[index] = 0
            delta = {"role": "assistant", "content": ""}
            yield self._part(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            )
        yield from super().parts(chunk)

    def _has_news(self, chunk: Chunk) -> bool:
        """A call comes whole, so empty deltas keep a client from timing out during a long one."""
        return self._has_tools or super()._has_news(chunk)

    def _whole_text(self, answer: Completion) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if calls := [*map(_call, answer.tool_calls)]:
            message |= {"content": answer.text or None, "tool_calls": calls}
        return {"message": message | _reasoning(answer)}

    def _part_text(self, chunk: Chunk) -> Json:
        delta, first = _reasoning(chunk), self._calls[chunk.sample_index]
        if chunk.tool_calls:
            calls = enumerate(chunk.tool_calls, first)
            delta["tool_calls"] = [{"index": index} | _call(each) for index, each in calls]
            self._calls[chunk.sample_index] += len(chunk.tool_calls)
        return {"delta": delta | {"content": chunk.text} if chunk.text or not delta else delta}

    def _scores(self, index: int, part: Chunk) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": _name(each), "logprob": _number(each), "bytes": list(each.piece)}

        content = [entry(e) | {"top_logprobs": [*map(entry, e.top)]} for e in part.logprobs]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    ID_PREFIX, WHOLE, PART = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, request: Request) -> None:
        super().__init__(request_id, model, request)
        # For each choice, the whole characters in its tokens so far.
        self._lengths = Counter[int]()
        self._decoders: dict[int, Any] = defaultdict(_decoder)

    def _whole_text(self, answer: Completion) -> Json:
        return {"text": answer.text}

    def _part_text(self, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _scores(self, index: int, part: Chunk) -> Json:
        offsets = []
        for each in part.logprobs:
            offsets.append(self._lengths[index])
            self._lengths[index] += len(self._decoders[index].decode(each.piece))
        return _columns(part.logprobs, offsets)


class EchoReply(CompletionReply):
    """Each choice starts with its prompt."""

    def __init__(
        self, request_id: str, model: str, request: Request, prompts: list[str], *, alone: bool
    ) -> None:
        """The prompts are `alone` if no token was asked for."""
        super().__init__(request_id, model, request)
        self._prompts, self._alone, self._begun = prompts, alone, set[int]()

    def whole(self, answers: Sequence[Completion]) -> Json:
        return super().whole([self._echoing(*each) for each in enumerate(answers)])

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        return super().parts(self._echoing(chunk.sample_index, chunk))

    def _echoing(self, index: int, part: P) -> P:
        if self._alone and part.usage:
            usage = replace(part.usage, completion_tokens=0)
            part = replace(part, text="", finish_reason="length", usage=usage)
        if index in self._begun:
            return part
        self._begun.add(index)
        return replace(part, text=self._prompts[index // self._samples] + part.text)

    def _scores(self, index: int, part: Chunk) -> Json:
        part = replace(part, logprobs=()) if self._alone else part
        if not part.prompt_logprobs:
            return super()._scores(index, part)
        text = self._prompts[index // self._samples]
        prompt = _columns(part.prompt_logprobs, [*_offsets(part.prompt_logprobs, text)])
        prompt["token_logprobs"][0] = prompt["top_logprobs"][0] = None
        self._lengths[index] = len(text)
        return {name: prompt[name] + each for name, each in super()._scores(index, part).items()}


def _reasoning(part: Part) -> Json:
    """Some clients read the one name, and some the other."""
    return dict.fromkeys(
        ("reasoning_content", "reasoning") if part.reasoning else (), part.reasoning
    )


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _columns(logprobs: Sequence[Logprob], offsets: list[int]) -> Json:
    return {
        "tokens": [*map(_name, logprobs)],
        "token_logprobs": [*map(_number, logprobs)],
        # As at OpenAI, the token itself is always among these.
        "top_logprobs": [
            {_name(other): _number(other) for other in (*each.top, each)} for each in logprobs
        ],
        "text_offset": offsets,
    }


def _offsets(tokens: Sequence[Logprob], text: str) -> Iterator[int]:
    """The text lacks a start token or a first space that the tokenizer added."""
    offset, decoder = 0, _decoder()
    for token in tokens:
        yield offset
        piece = decoder.decode(token.piece)
        offset += next(len(e) for e in (piece, piece.lstrip(" "), "") if text.startswith(e, offset))


def _decoder() -> Any:
    return getincrementaldecoder("utf-8")("replace")


def _name(token: Logprob) -> str:
    """Part of a character is escaped, so that no two tokens get one name."""
    return token.piece.decode(errors="backslashreplace")


def _number(token: Logprob) -> float:
    return token.logprob if token.logprob > IMPOSSIBLE else IMPOSSIBLE
