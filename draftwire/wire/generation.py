"""The messages of GenerationService."""

from collections.abc import Sequence
from typing import cast

from draftwire.errors import RequestError
from draftwire.generation import Chunk, FinishReason, Message, Request, Usage
from draftwire.sampling import Sampling
from draftwire.v1 import generation_pb2 as pb

_REASON_CODES: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_REASONS = {code: reason for reason, code in _REASON_CODES.items()}


def encode_sampling(sampling: Sampling) -> pb.Sampling:
    return pb.Sampling(**vars(sampling))


def decode_sampling(message: pb.Sampling) -> Sampling:
    return Sampling(**{field.name: value for field, value in message.ListFields()})


def encode_request(request: Request) -> pb.GenerateRequest:
    try:
        message = pb.GenerateRequest(
            max_tokens=request.max_tokens,
            sampling=encode_sampling(request.sampling),
            plain=request.plain,
            return_prompt_token_ids=request.return_prompt_token_ids,
        )
        match request.prompt:
            case str(text):
                message.prompt = text
            case bytes() | bytearray() | [dict(), *_]:
                raise TypeError("a prompt is a str, a list of Message, or a list of token ids")
            case turns if all(isinstance(turn, Message) for turn in turns):
                message.messages.extend(pb.Message(**vars(turn)) for turn in turns)
            case tokens:
                message.token_ids.extend(cast(Sequence[int], tokens))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None
    return message


def decode_request(message: pb.GenerateRequest) -> Request:
    turns = [Message(turn.role, turn.content) for turn in message.messages]
    if message.HasField("prompt") + bool(turns) + bool(message.token_ids) != 1:
        raise RequestError("exactly one of prompt, messages and token_ids is required")
    return Request(
        turns or list(message.token_ids) or message.prompt,
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        sampling=decode_sampling(message.sampling),
        plain=message.plain,
        return_prompt_token_ids=message.return_prompt_token_ids,
    )


def encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        text=chunk.text,
        token_ids=chunk.token_ids,
        from_draft=chunk.from_draft,
        finish_reason=_REASON_CODES[chunk.finish_reason],
        usage=pb.Usage(**vars(chunk.usage)) if chunk.usage else None,
        prompt_token_ids=chunk.prompt_token_ids,
    )


def decode_chunk(message: pb.GenerateResponse) -> Chunk:
    counts = {field.name: count for field, count in message.usage.ListFields()}
    return Chunk(
        text=message.text,
        token_ids=tuple(message.token_ids),
        from_draft=message.from_draft,
        finish_reason=_REASONS.get(message.finish_reason, "stop"),
        usage=Usage(**counts) if message.HasField("usage") else None,
        prompt_token_ids=tuple(message.prompt_token_ids),
    )
