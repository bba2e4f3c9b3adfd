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
from draftwire.protocol.tools import Tool, ToolCall, ToolChoice
from draftwire.sampling.guide import Guide
from draftwire.sampling.settings import Sampling, given_settings
from draftwire.v1 import generation_pb2 as pb

_REASON_CODES: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_REASONS = {code: reason for reason, code in _REASON_CODES.items()}
_CHOICE_CODES: dict[ToolChoice, pb.ToolChoice.ValueType] = {
    "auto": pb.TOOL_CHOICE_UNSPECIFIED,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
_CHOICES: dict[int, ToolChoice] = {code: choice for choice, code in _CHOICE_CODES.items()}
_CHOICES[pb.TOOL_CHOICE_AUTO] = "auto"
_COMPOSITE = (  # the fields of a request that are not copied as they are
    *("prompt", "messages", "token_ids", "sampling", "guide", "resume"),
    *("tools", "tool_choice", "required_tool"),
)


def encode_sampling(sampling: Sampling) -> pb.Sampling:
    return pb.Sampling(**given_settings(sampling))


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
            tools=[pb.Tool(**vars(each)) for each in request.tools],
            **{name: value for name, value in vars(request).items() if name not in _COMPOSITE},
        )
        if isinstance(request.tool_choice, Tool):
            message.required_tool = request.tool_choice.name
        else:
            message.tool_choice = _CHOICE_CODES[request.tool_choice]
        match request.prompt:
            case str(text):
                message.prompt = text
            case bytes() | bytearray() | [dict(), *_]:
                raise TypeError("a prompt is a str, a list of Message, or a list of token ids")
            case messages if all(isinstance(each, Message) for each in messages):
                message.messages.extend(map(_encode_message, cast(Sequence[Message], messages)))
            case tokens:
                message.token_ids.extend(cast(Sequence[int], tokens))
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None
    return message


def decode_request(message: pb.GenerateRequest) -> Request:
    messages = [*map(_decode_message, message.messages)]
    if message.HasField("prompt") + bool(messages) + bool(message.token_ids) != 1:
        raise RequestError("exactly one of prompt, messages and token_ids is required")
    return Request(
        messages or list(message.token_ids) or message.prompt,
        sampling=decode_sampling(message.sampling),
        guide=decode_guide(message),
        resume=[each.token_ids for each in message.resume],
        tools=[Tool(e.name, e.description, e.parameters, strict=e.strict) for e in message.tools],
        tool_choice=_decode_tool_choice(message),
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
        reasoning=chunk.reasoning,
        tool_calls=_encode_calls(chunk.tool_calls),
        prompt_logprobs=[*map(_encode_logprob, chunk.prompt_logprobs)] or None,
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
        reasoning=message.reasoning,
        tool_calls=_decode_calls(message),
        prompt_logprobs=tuple(map(_decode_logprob, message.prompt_logprobs)),
    )


def encode_tokenize(prompt: str | Request, *, add_special_tokens: bool) -> pb.TokenizeRequest:
    request = encode_request(prompt if isinstance(prompt, Request) else Request(prompt))
    return pb.TokenizeRequest(request=request, add_special_tokens=add_special_tokens)


def encode_detokenize(tokens: Sequence[int]) -> pb.DetokenizeRequest:
    try:
        return pb.DetokenizeRequest(token_ids=tokens)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None


def encode_model_info(info: ModelInfo) -> pb.GetModelInfoResponse:
    return pb.GetModelInfoResponse(**vars(info))


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    return ModelInfo(
        name=message.name,
        vocab_size=message.vocab_size,
        max_context=message.max_context,
        eos_token_ids=tuple(message.eos_token_ids),
        has_chat_template=message.has_chat_template,
        fingerprint=message.fingerprint,
        drafters=message.drafters,
    )


def _encode_message(message: Message) -> pb.Message:
    fields: dict[str, Any] = {**vars(message), "tool_calls": _encode_calls(message.tool_calls)}
    return pb.Message(**fields)


def _decode_message(message: pb.Message) -> Message:
    fields: dict[str, Any] = {"role": "", "content": "", **_given(message)}
    return Message(**{**fields, "tool_calls": _decode_calls(message)})


def _encode_calls(calls: Sequence[ToolCall]) -> list[pb.ToolCall] | None:
    return [pb.ToolCall(**vars(each)) for each in calls] if calls else None


def _decode_calls(holder: pb.Message | pb.GenerateResponse) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(id=e.id, name=e.name, arguments=e.arguments) for e in holder.tool_calls)


def _decode_tool_choice(message: pb.GenerateRequest) -> ToolChoice | Tool:
    if message.tool_choice not in _CHOICES:
        raise RequestError(f"tool_choice {message.tool_choice} is not known")
    if not message.required_tool:
        return _CHOICES[message.tool_choice]
    if message.tool_choice not in (pb.TOOL_CHOICE_UNSPECIFIED, pb.TOOL_CHOICE_REQUIRED):
        raise RequestError("with required_tool, tool_choice must be unset or required")
    return Tool(message.required_tool)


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
