"""The messages of GenerationService."""

from collections.abc import Sequence
from typing import Any, cast

from draftwire.errors import RequestError
from draftwire.protocol.generation import (
    Chunk,
    FinishReason,
    Logprob,
    Message,
    ModelInfo,
    Profile,
    Request,
    Usage,
)
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling
from draftwire.v1 import generation_pb2 as pb

_REASON_CODES: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_REASONS = {code: reason for reason, code in _REASON_CODES.items()}
_COMPOSITE = ("prompt", "messages", "token_ids", "sampling", "guide", "resume")  # of a request


def encode_sampling(sampling: Sampling) -> pb.Sampling:
    return pb.Sampling(**vars(sampling))


def decode_sampling(message: pb.Sampling) -> Sampling:
    return Sampling(**_given(message))


def encode_guide(guide: Guide | None) -> pb.Guide | None:
    return pb.Guide(**vars(guide)) if guide else None


def decode_guide(holder: Any) -> Guide | None:
    """From a message that has a `guide` field."""
    return Guide(**_given(holder.guide)) if holder.HasField("guide") else None


def encode_request(request: Request) -> pb.GenerateRequest:
    try:
        message = pb.GenerateRequest(
            sampling=encode_sampling(request.sampling),
            guide=encode_guide(request.guide),
            resume=[pb.Received(token_ids=each) for each in request.resume],
            **{name: value for name, value in vars(request).items() if name not in _COMPOSITE},
        )
        match request.prompt:
            case str(text):
                message.prompt = text
            case bytes() | bytearray() | [dict(), *_]:
                raise TypeError("a prompt is a str, a list of Message, or a list of token ids")
            case messages if all(isinstance(each, Message) for each in messages):
                message.messages.extend(pb.Message(**vars(each)) for each in messages)
            case tokens:
                message.token_ids.extend(cast(Sequence[int], tokens))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None
    return message


def decode_request(message: pb.GenerateRequest) -> Request:
    messages = [Message(each.role, each.content) for each in message.messages]
    if message.HasField("prompt") + bool(messages) + bool(message.token_ids) != 1:
        raise RequestError("exactly one of prompt, messages and token_ids is required")
    return Request(
        messages or list(message.token_ids) or message.prompt,
        sampling=decode_sampling(message.sampling),
        guide=decode_guide(message),
        resume=[each.token_ids for each in message.resume],
        **{name: value for name, value in _given(message).items() if name not in _COMPOSITE},
    )


def encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        text=chunk.text,
        token_ids=chunk.token_ids,
        from_draft=chunk.from_draft,
        finish_reason=_REASON_CODES[chunk.finish_reason],
        usage=pb.Usage(**vars(chunk.usage)) if chunk.usage else None,
        prompt_token_ids=chunk.prompt_token_ids,
        sample_index=chunk.sample_index,
        logprobs=map(_encode_logprob, chunk.logprobs),
        profile=pb.Profile(**vars(chunk.profile)) if chunk.profile else None,
    )


def decode_chunk(message: pb.GenerateResponse) -> Chunk:
    return Chunk(
        text=message.text,
        token_ids=tuple(message.token_ids),
        from_draft=message.from_draft,
        finish_reason=_REASONS.get(message.finish_reason, "stop"),
        usage=Usage(**_given(message.usage)) if message.HasField("usage") else None,
        prompt_token_ids=tuple(message.prompt_token_ids),
        sample_index=message.sample_index,
        logprobs=tuple(map(_decode_logprob, message.logprobs)),
        profile=Profile(**_given(message.profile)) if message.HasField("profile") else None,
    )


def encode_model_info(info: ModelInfo) -> pb.GetModelInfoResponse:
    return pb.GetModelInfoResponse(**vars(info))


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    return ModelInfo(
        name=message.name,
        vocab_size=message.vocab_size,
        max_context=message.max_context,
        eos_token_ids=tuple(message.eos_token_ids),
        has_chat_template=message.has_chat_template,
    )


def _encode_logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(
        token_id=logprob.token_id,
        logprob=logprob.logprob,
        piece=logprob.piece,
        top=map(_encode_logprob, logprob.top),
    )


def _decode_logprob(message: pb.Logprob) -> Logprob:
    top = tuple(map(_decode_logprob, message.top))
    return Logprob(token_id=message.token_id, logprob=message.logprob, piece=message.piece, top=top)


def _given(message: Any) -> dict[str, Any]:
    """The fields that are set, so that the others take a dataclass's defaults."""
    return {field.name: value for field, value in message.ListFields()}
