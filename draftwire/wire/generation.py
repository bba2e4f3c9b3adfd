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
        turns = [pb.Message(**vars(turn)) for turn in request.prompt if isinstance(turn, Message)]
        if isinstance(request.prompt, str):
            message.prompt = request.prompt
        elif len(turns) == len(request.prompt):
            message.messages.CopyFrom(pb.Conversation(messages=turns))
        else:
            message.token_ids.ids.extend(cast(Sequence[int], request.prompt))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None
    return message


def decode_request(message: pb.GenerateRequest) -> Request:
    prompt: str | list[Message] | list[int]
    match message.WhichOneof("input"):
        case "prompt":
            prompt = message.prompt
        case "messages":
            prompt = [Message(turn.role, turn.content) for turn in message.messages.messages]
        case "token_ids":
            prompt = list(message.token_ids.ids)
        case _:
            raise RequestError("one of prompt, messages and token_ids is required")
    return Request(
        prompt,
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
        finish_reason=_REASONS[message.finish_reason],
        usage=Usage(**counts) if message.HasField("usage") else None,
        prompt_token_ids=tuple(message.prompt_token_ids),
    )
