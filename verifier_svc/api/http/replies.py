"""Our answers, in OpenAI's shapes. A reply is made for one request, and streamed or given whole."""

import time
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from draftwire.protocol.generation import Chunk, Completion, Logprob, Usage

Json = dict[str, Any]

IMPOSSIBLE = -9999.0  # OpenAI's logprob where JSON cannot say -inf


class Reply(ABC):
    ID_PREFIX: str
    WHOLE: str
    PART: str

    def __init__(self, request_id: str, model: str, *, samples: int, logprobs: bool) -> None:
        """`samples` is how many choices each prompt has."""
        self._samples, self._logprobs = samples, logprobs
        identity = f"{self.ID_PREFIX}-{request_id}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._usage = Usage()

    def whole(self, answers: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, answer) | self._whole_text(answer.text)
            for index, answer in enumerate(answers)
        ]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._counts()}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        """The event for a chunk, unless it has nothing to tell."""
        if chunk.text or chunk.logprobs or chunk.finish_reason:
            yield self._part(self._choice(chunk.sample_index, chunk) | self._part_text(chunk.text))

    def last_part(self) -> Json:
        return self._head | {"object": self.PART, "choices": [], "usage": self._counts()}

    def _part(self, choice: Json) -> Json:
        return self._head | {"object": self.PART, "choices": [choice]}

    def _choice(self, index: int, part: Chunk | Completion) -> Json:
        if usage := part.usage:
            # A prompt counts once, however many samples it has.
            again = index % self._samples
            self._usage += replace(usage, prompt_tokens=0, cached_tokens=0) if again else usage
        logprobs = self._scores(index, part.logprobs) if self._logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason}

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
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _part_text(self, text: str) -> Json: ...

    @abstractmethod
    def _scores(self, index: int, logprobs: Sequence[Logprob]) -> Json: ...


class ChatReply(Reply):
    ID_PREFIX, WHOLE, PART = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, *, samples: int, logprobs: bool) -> None:
        super().__init__(request_id, model, samples=samples, logprobs=logprobs)
        self._begun: set[int] = set()

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        # A choice opens with its role alone: the openai client would count logprobs there twice.
        if (index := chunk.sample_index) not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
            yield self._part(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            )
        yield from super().parts(chunk)

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _part_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _scores(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        def entry(each: Logprob) -> Json:
            return {"token": _name(each), "logprob": _number(each), "bytes": list(each.piece)}

        content = [entry(each) | {"top_logprobs": [*map(entry, each.top)]} for each in logprobs]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    ID_PREFIX, WHOLE, PART = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, *, samples: int, logprobs: bool) -> None:
        super().__init__(request_id, model, samples=samples, logprobs=logprobs)
        # For each choice, the whole characters in its tokens so far.
        self._lengths = Counter[int]()
        self._decoders: dict[int, Any] = defaultdict(
            lambda: getincrementaldecoder("utf-8")("replace")
        )

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _part_text(self, text: str) -> Json:
        return {"text": text}

    def _scores(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._lengths[index])
            self._lengths[index] += len(self._decoders[index].decode(each.piece))
        return {
            "tokens": [*map(_name, logprobs)],
            "token_logprobs": [*map(_number, logprobs)],
            # As at OpenAI, the token itself is always among these.
            "top_logprobs": [
                {_name(other): _number(other) for other in (*each.top, each)} for each in logprobs
            ],
            "text_offset": offsets,
        }


def _name(token: Logprob) -> str:
    """Part of a character is escaped, so that no two tokens get one name."""
    return token.piece.decode(errors="backslashreplace")


def _number(token: Logprob) -> float:
    return token.logprob if token.logprob > IMPOSSIBLE else IMPOSSIBLE
