"""Tools and reasoning give the same over gRPC and through the openai client, whole or streamed."""

import json
from dataclasses import replace

import grpc
import openai
import pytest

from draftwire import AsyncClient, Message, Request, RequestError
from draftwire.models.runner import ModelRunner
from draftwire.protocol.wire.generation import decode_request
from draftwire.v1 import generation_pb2 as pb
from tests.support.chats import CLOCK, WEATHER, asking, call, chat_model, dictate, written
from tests.support.services import capture, running_drafter, running_verifier

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")

HI = [{"role": "user", "content": "Weather?"}]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": json.loads(WEATHER.parameters)},
    },
    {"type": "function", "function": {"name": "clock"}, "cache_control": {"type": "ephemeral"}},
]
CALLS = [call("weather", city="Oslo 🌧"), call("clock")]
WRITTEN = f"{written('weather', city='Oslo 🌧')}\n{written('clock')}"


class Served:
    def __init__(self, runner, client, grpc_client):
        self.runner, self.client, self.grpc = runner, client, grpc_client

    async def dictate(self, request, text):
        tokens = self.runner.checkpoint.tokenizer.encode(text)
        dictate(self.runner, tokens, len(await self.grpc.tokenize(request)))

    async def whole_and_streamed(self, messages=HI, **fields):
        fields |= {"model": "tiny", "messages": messages, "temperature": 0}
        whole = await self.client.chat.completions.create(**fields)
        type(whole).model_validate(whole.to_dict())
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        async for part in await self.client.chat.completions.create(**fields, **options):
            state.handle_chunk(part)
        return whole, state.current_completion_snapshot


@pytest.fixture
async def served(zoo, monkeypatch):
    name, runners = chat_model(zoo), capture(monkeypatch, ModelRunner)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with (
        running_verifier(name, served_model_name="tiny") as ports,
        running_drafter(name, ports["--draft-port"]),
        AsyncClient(ports["--port"]) as grpc_client,
        openai.AsyncOpenAI(base_url=f"http://{ports['--http-port']}/v1", api_key="-") as client,
    ):
        yield Served(runners[0], client, grpc_client)


@pytest.mark.parametrize(("choice", "text"), [("auto", "Wait."), ("required", "")])
async def test_calls_and_reasoning_come_apart_in_both_apis(served, choice, text):
    request = asking(tool_choice=choice, samples=2)
    await served.dictate(request, f"<think>Hm é</think>\n\n{text}{WRITTEN}")
    answers = await served.grpc.generate_all(request)
    for answer in answers:
        assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm é", text, "tool_calls")
        assert [(each.name, each.arguments) for each in answer.tool_calls] == CALLS
        assert answer.usage.reasoning_tokens == 7
    assert len({each.id for answer in answers for each in answer.tool_calls}) == 4

    replies = await served.whole_and_streamed(tools=TOOLS, tool_choice=choice, n=2)
    for reply in replies:
        assert reply.usage.completion_tokens_details.reasoning_tokens == 14
        for each in reply.choices:
            message, functions = each.message, [e.function for e in each.message.tool_calls]
            assert (message.reasoning_content, message.reasoning) == ("Hm é", "Hm é")
            assert (message.content or "", each.finish_reason) == (text, "tool_calls")
            assert [(function.name, function.arguments) for function in functions] == CALLS
            assert len({e.id for e in message.tool_calls}) == 2
    assert replies[0].choices[0].message.content == (text or None)


async def test_an_answer_can_be_sent_back_with_its_results(served):
    await served.dictate(asking(), f"<think>Hm</think>{WRITTEN}")
    answer = await served.grpc.generate(asking())
    results = [Message("tool", "rain", tool_call_id=each.id) for each in answer.tool_calls]
    request = asking([*asking().prompt, answer.message, *results])
    prompt = await served.grpc.tokenize(request)
    assert (await served.grpc.detokenize(prompt)).endswith(f"[a]{WRITTEN}[t]rain[t]rain[a]")

    replies = await served.whole_and_streamed(tools=TOOLS)
    await served.dictate(request, "It rains.")
    for message in (each.choices[0].message for each in replies):
        results = [
            {"role": "tool", "content": "rain", "tool_call_id": e.id} for e in message.tool_calls
        ]
        for reply in await served.whole_and_streamed([*HI, message, *results], tools=TOOLS):
            [choice] = reply.choices
            assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")
            assert (choice.message.tool_calls, reply.usage.prompt_tokens) == (None, len(prompt))


async def test_a_named_tool_is_called_once_and_the_drafter_follows_its_grammar(served):
    request = asking(tool_choice=CLOCK, reasoning_effort="none")
    for _ in range(200):  # until the drafter has attached, and has compiled the grammar
        if (answer := await served.grpc.generate(request)).usage.accepted_tokens > 12:
            break
    assert answer.usage.accepted_tokens > 12
    assert [(each.name, each.arguments) for each in answer.tool_calls] == CALLS[1:]
    named = {"type": "function", "function": {"name": "clock"}}
    fields = {"tools": TOOLS, "tool_choice": named, "reasoning_effort": "none"}
    for reply in await served.whole_and_streamed(**fields):
        assert [each.function.name for each in reply.choices[0].message.tool_calls] == ["clock"]


async def test_fields_that_clients_add_to_messages_are_taken(served):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    messages = [
        {"role": "user", "content": [part], "name": "a", "type": "text", "cache_control": {}},
        {"role": "assistant", "content": "It", "reasoning_content": "hm", "refusal": None},
    ]
    more = {"continue_final_message": True, "add_generation_prompt": False}
    more["chat_template_kwargs"] = {"enable_thinking": False}
    fields = {"tools": TOOLS, "tool_choice": "none", "max_tokens": 3, "extra_body": more}
    for reply in await served.whole_and_streamed(messages, **fields):
        assert reply.usage.prompt_tokens == len("[u]Hello[a]It")


@pytest.mark.parametrize(
    "options",
    [{"tools": [CLOCK]}, {"tool_choice": "required"}, {"reasoning_effort": "low"}],
    ids=str,
)
async def test_what_needs_a_conversation_is_refused_for_a_plain_prompt(served, options):
    with pytest.raises(RequestError, match=f"{next(iter(options))} needs messages") as failure:
        await served.grpc.generate(Request("a", **options))
    assert failure.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "fields", [{"tool_choice": 9}, {"tool_choice": pb.TOOL_CHOICE_NONE, "required_tool": "a"}]
)
def test_a_tool_choice_that_means_nothing_is_refused(fields):
    with pytest.raises(RequestError, match="tool_choice"):
        decode_request(pb.GenerateRequest(prompt="a", **fields))


@pytest.mark.parametrize("options", [{"tools": [{"name": "a"}]}, {"tool_choice": "weather"}])
def test_the_python_client_says_what_a_tool_must_be(options):
    with pytest.raises(RequestError, match="a Tool"):
        replace(asking(), **options)
