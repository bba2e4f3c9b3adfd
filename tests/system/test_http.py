"""The OpenAI-compatible API, through the official client."""

import asyncio
import json
import re
import string
import threading
from dataclasses import replace

import aiohttp
import jsonschema
import openai
import pydantic
import pytest
import torch

from drafter_svc.settings import Method
from draftwire import AsyncClient, Message, Request, Sampling
from draftwire.models.runner import ModelRunner
from tests.support.drafts import settings_for
from tests.support.lockstep import fixed
from tests.support.models import END, byte_tokenizer
from tests.support.services import (
    capture,
    eventually,
    running_drafter,
    running_drafter_with,
    running_verifier,
)
from verifier_svc.engine.sequence import Sequence

# The client warns of its own legacy endpoint, and of its own parsed messages.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")

BYTES = byte_tokenizer()
HI = [{"role": "user", "content": "Hi there, how are you today?"}]


class Served:
    def __init__(self, name, ports, client, grpc_client, runners):
        self.name, self.client, self.grpc, self.runners = name, client, grpc_client, runners
        self.url = f"http://{ports['--http-port']}"

    def chat(self, messages=HI, **fields):
        fields = {"model": self.name, "max_tokens": 24} | fields
        return self.client.chat.completions.create(messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.name, prompt=prompt, **fields)


@pytest.fixture
async def served(zoo, monkeypatch):
    name, runners = zoo.model(eos_token_id=END), capture(monkeypatch, ModelRunner)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with (
        running_verifier(name) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
        AsyncClient(ports["--port"]) as grpc_client,
        openai.AsyncOpenAI(
            base_url=f"http://{ports['--http-port']}/v1",
            api_key="unused",
            max_retries=0,
        ) as client,
    ):
        yield Served(name, ports, client, grpc_client, runners)


async def fetch(method, url, data=None, headers=None):
    async with aiohttp.request(method, url, data=data, headers=headers) as response:
        return response.status, await response.json()


async def test_a_chat_gives_what_grpc_gives_whole_and_streamed(served):
    shared = {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5}
    ours = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    sampling = Sampling(seed=2**64 - 2, logit_bias={70: 3}, **shared, **ours)
    turns = [Message("system", "a\nb"), Message("user", "é🙂")]
    request = Request(turns, max_tokens=30, sampling=sampling, samples=2, logprobs=2, stop="gg")
    expected = await served.grpc.generate_all(request)

    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": "é🙂"}]
    fields = {"seed": -2, "logit_bias": {"70": 3}, "extra_body": ours, "stop": "gg", **shared}
    fields |= {"n": 2, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = await served.chat(messages, **fields)
    type(whole).model_validate(whole.to_dict())
    async with served.client.chat.completions.stream(
        model=served.name, messages=messages, stream_options={"include_usage": True}, **fields
    ) as stream:
        await stream.until_done()
    for reply in (whole, stream.current_completion_snapshot):
        for choice, answer in zip(reply.choices, expected, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", answer.text)
            assert choice.finish_reason == answer.finish_reason
            assert [
                (bytes(each.bytes), each.logprob, [other.logprob for other in each.top_logprobs])
                for each in choice.logprobs.content
            ] == [(e.piece, e.logprob, [other.logprob for other in e.top]) for e in answer.logprobs]
        usage, prompt = reply.usage, expected[0].usage.prompt_tokens
        assert usage.completion_tokens == sum(len(answer.token_ids) for answer in expected)
        assert (usage.prompt_tokens, usage.total_tokens) == (
            prompt,
            prompt + usage.completion_tokens,
        )
        assert usage.prompt_tokens_details.cached_tokens == 32
    assert expected[0].text != expected[1].text


async def test_a_prediction_is_followed_and_counted_whole_in_parts_and_over_grpc(zoo):
    letters = dict.fromkeys(BYTES.encode(string.ascii_letters), 50)
    lookup = settings_for(zoo.target, limits=fixed(12, 1), method=Method.SUFFIX)
    fields = {"messages": HI, "max_tokens": 100, "seed": 1, "logit_bias": letters}
    async with (
        running_verifier(zoo.target) as ports,
        running_drafter_with(replace(lookup, verifiers=(ports["--draft-port"],))),
        AsyncClient(ports["--port"]) as client,
    ):

        async def chat(salt, **more):
            url = f"http://{ports['--http-port']}/v1/chat/completions"
            _, reply = await fetch("POST", url, json.dumps(fields | more | {"cache_salt": salt}))
            return reply["choices"][0]["message"]["content"], reply["usage"]

        text, usage = await chat("none")
        assert usage["speculation"]["steps"] > 70
        edited = f"{text[:40]}123{text[40:]}"
        parts = [{"type": "text", "text": each} for each in (edited[:9], edited[9:])]
        for salt, content in (("whole", edited), ("parts", parts)):
            same, usage = await chat(salt, prediction={"type": "content", "content": content})
            assert same == text
            assert [*usage["completion_tokens_details"].values()] == [100, 3, 0]
            counts = usage["speculation"]
            assert counts["accepted_tokens"] > 50
            assert counts["steps"] + counts["accepted_tokens"] == 100
        same, usage = await chat("long", prediction={"type": "content", "content": text * 400})
        assert (same, [*usage["completion_tokens_details"].values()]) == (text, [0, 0, 0])

        sampling = Sampling(seed=1, logit_bias=letters)
        request = Request([Message(**HI[0])], max_tokens=100, sampling=sampling, prediction=edited)
        answer = await client.generate(request)
    assert (answer.text, answer.usage.rejected_prediction_tokens) == (text, 3)
    assert answer.usage.accepted_tokens > 50


async def test_completions_take_text_ids_and_lists_of_either(served):
    fields = {"seed": 1, "n": 2, "extra_body": {"ignore_eos": True}}
    alone = [await served.complete(each, **fields) for each in ("ab", BYTES.encode("c"))]
    texts = [choice.text for reply in alone for choice in reply.choices]
    for prompts in (["ab", "c"], [BYTES.encode("ab"), BYTES.encode("c")]):
        reply = await served.complete(prompts, **fields)
        type(reply).model_validate(reply.to_dict())
        assert [(each.index, each.text) for each in reply.choices] == [*enumerate(texts)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4 * 16)
    streamed = [""] * 4
    async for part in await served.complete(["ab", "c"], stream=True, **fields):
        streamed[part.choices[0].index] += part.choices[0].text
    assert streamed == texts


async def test_completion_logprobs_name_parts_of_characters_and_give_offsets(served):
    reply = await served.complete("a", logprobs=1, extra_body={"guide": {"choice": ["aéb"]}})
    scores = reply.choices[0].logprobs
    assert scores.tokens == ["a", r"\xc3", r"\xa9", "b", "<end>"]
    assert scores.text_offset == [0, 1, 1, 2, 3]
    rows = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    assert all(top[token] == logprob < 0 and len(top) <= 2 for token, logprob, top in rows)


async def test_response_format_holds_the_answer_to_its_schema(served):
    class Inner(pydantic.BaseModel):
        flag: bool

    class Outer(pydantic.BaseModel):
        inner: Inner
        count: int = pydantic.Field(ge=3, le=9)

    reply = await served.client.chat.completions.parse(
        model=served.name, messages=HI, response_format=Outer, n=3
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), Outer.model_json_schema())
    # An answer can be sent back as it came.
    again = [*HI, reply.choices[0].message, *HI]
    closing = {BYTES.encode("}")[0]: 100}
    reply = await served.chat(again, response_format={"type": "json_object"}, logit_bias=closing)
    assert reply.choices[0].message.content == "{}"


async def test_the_salt_reaches_the_cache_and_inert_fields_are_accepted(served):
    inert = {"user": "u", "tools": [], "tool_choice": "none", "stop": None, "store": False}
    replies = [await served.chat(extra_body={"cache_salt": salt}, **inert) for salt in "aba"]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 0, 32]


async def test_values_that_clients_send_for_nothing_special_are_accepted(served):
    turns = [*HI, {"role": "assistant", "content": None}, *HI]
    greedy = await served.chat(turns, temperature=0)
    narrow = await served.chat(turns, top_p=0, stop="", functions=[], function_call="none")
    assert narrow.choices == greedy.choices
    more = {"min_tokens": 20, "ignore_eos": True}
    reply = await served.complete("a", n=2, best_of=2, logprobs=False, stop=[""], extra_body=more)
    assert (reply.usage.completion_tokens, reply.choices[0].logprobs) == (40, None)


async def test_a_seed_of_minus_one_is_none(served):
    replies = [await served.complete("a", seed=-1) for _ in range(4)]
    assert len({each.choices[0].text for each in replies}) > 1


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": definition}}


def tool(**fields):
    return {"type": "function", "function": {"name": "f"} | fields}


TOOL, UNIQUE = tool(), tool(name="g", parameters={"properties": {"a": {"uniqueItems": True}}})
CALLED_BADLY = {"role": "assistant", "tool_calls": [tool(arguments="{")]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_CHATS = [
    ("tools: 'f': another tool has the same name", {"tools": [TOOL, TOOL]}),
    ("tools: 'a b': its name must be", {"tools": [tool(name="a b")]}),
    ("tools: 'f': its parameters must be", {"tools": [tool(parameters={"type": "string"})]}),
    ("tools: 'f': its properties must be", {"tools": [tool(parameters={"properties": {"a": 1}})]}),
    ("tools: 'f': its required must be", {"tools": [tool(parameters={"required": "a"})]}),
    ("tools: 'g': .*uniqueItems", {"tools": [TOOL, UNIQUE], "tool_choice": "required"}),
    ("tools: the length of 'f' .*--max-tool-length", {"tools": [tool(description="a" * 200_000)]}),
    ("tools.0.function.parameters: .*in the tool 'f'", {"tools": [tool(parameters="{}")]}),
    ("tools.1.type: .*in the tool 'g'", {"tools": [TOOL, {"type": "custom", "name": "g"}]}),
    ("number of tools must be at most 512 .--max-tools", {"tools": [TOOL] * 513}),
    ("tool_choice is required, and there are no tools", {"tool_choice": "required"}),
    ("tool_choice names 'g'", {"tools": [TOOL], "tool_choice": tool(name="g")}),
    ("tool_choice: it must be auto, none", {"tools": [TOOL], "tool_choice": "f"}),
    ("arguments of the call of 'f' cannot be read", {"messages": [*HI, CALLED_BADLY]}),
    ("cannot set chat_template", {"extra_body": {"chat_template_kwargs": {"chat_template": "a"}}}),
    ("add_generation_prompt: it must differ", {"extra_body": {"add_generation_prompt": False}}),
    ("temprature: this field is not supported", {"extra_body": {"temprature": 0}}),
    ("messages.0.nmae: this field", {"messages": [HI[0] | {"nmae": "n"}]}),
    ("messages.0.role", {"messages": [{"role": "robot", "content": "a"}]}),
    ("messages.0.content.0.type", {"messages": [{"role": "user", "content": [IMAGE]}]}),
    ("messages: List should have", {"messages": []}),
    ("temperature must be", {"temperature": -1}),
    ("temperature: Input should be a valid number", {"temperature": "hot"}),
    ("max_tokens must be", {"max_tokens": 0}),
    ("n: Input should be", {"n": 0}),
    ("stop: it must be", {"stop": 5}),
    ("top_logprobs: it needs", {"top_logprobs": 2}),
    ("logit_bias.x", {"logit_bias": {"x": 1}}),
    (f"token id {10**30} in logit_bias", {"logit_bias": {str(10**30): 1}}),
    ("uniqueItems", {"response_format": schema({"uniqueItems": True})}),
    ("response_format: json_schema", {"response_format": {"type": "json_schema"}}),
    ("guide: it cannot", {"response_format": schema({}), "extra_body": {"guide": {"regex": "a"}}}),
    ("context of 2048", {"messages": [{"role": "user", "content": "a" * 2048}]}),
]
BAD_COMPLETIONS = [
    ("max_tokens must be", "a", {"max_tokens": 0}),
    ("suffix: this field is not supported", "a", {"suffix": "b"}),
    ("best_of: this field is not supported", "a", {"best_of": 2}),
    ("logprobs must be", "a", {"logprobs": 21}),
    ("the prompt is empty", [], {}),
    ("the prompt is empty", ["a", ""], {}),
    ("prompt: it must be", [1.0] * 50_000, {}),
    ("n times the prompts", ["a"] * 65, {"n": 2}),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_what_is_wrong_or_unsupported_is_refused_by_name(served, stream):
    calls = [(cause, served.chat, fields) for cause, fields in BAD_CHATS]
    calls += [(cause, served.complete, more | {"prompt": p}) for cause, p, more in BAD_COMPLETIONS]
    for cause, call, fields in calls:
        with pytest.raises(openai.BadRequestError, match=cause) as failure:
            await call(stream=stream, **fields)
        assert failure.value.type == "invalid_request_error"
        if named := re.match(r"(\S+): |(temperature|max_tokens) must", cause):
            assert failure.value.param == (named[1] or named[2])
    with pytest.raises(openai.NotFoundError, match="other") as failure:
        await served.chat(model="other", stream=stream)
    assert failure.value.code == "model_not_found"


async def test_every_error_has_openais_shape(served):
    url = f"{served.url}/v1/completions"
    for status, arguments in [
        (400, ("POST", url, b"{")),
        (400, ("POST", url, b"[]")),
        (400, ("POST", url, b"[" * 100_000)),
        (400, ("POST", url, b'{"prompt": "\xff"}')),
        (400, ("POST", url, rb'{"prompt": "\ud800"}')),
        (400, ("POST", url, b'{"prompt": "a", "temperature": NaN}')),
        (400, ("POST", url, b"{}", {"Content-Encoding": "gzip"})),
        (404, ("GET", f"{served.url}/v1/embeddings")),
        (405, ("GET", url)),
        (413, ("POST", url, "a" * (4 << 20) + "a")),
    ]:
        got, body = await fetch(*arguments)
        assert (got, [*body["error"]]) == (status, ["message", "type", "param", "code"])
    assert (await fetch("POST", url, '\ufeff{"prompt": "a"}\r\n'.encode()))[0] == 200


async def test_the_model_is_listed(served):
    [listed] = (await served.client.models.list()).data
    assert (listed.id, listed.max_model_len) == (served.name, 2048)
    assert await served.client.models.retrieve(served.name) == listed


async def test_health_and_requests_say_unavailable_until_the_model_has_loaded(zoo, monkeypatch):
    forward, go = ModelRunner.forward, threading.Event()
    monkeypatch.setattr(ModelRunner, "forward", lambda *given: go.wait(60) and forward(*given))
    async with running_verifier(zoo.target, until_ready=False) as ports:
        url = f"http://{ports['--http-port']}"
        assert (await fetch("GET", f"{url}/health"))[0] == 503
        assert (await fetch("POST", f"{url}/v1/completions", '{"prompt": "a"}'))[0] == 503
        go.set()
        async with asyncio.timeout(60):
            while (await fetch("GET", f"{url}/health"))[0] != 200:  # noqa: ASYNC110 - as a probe
                await asyncio.sleep(0.01)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_hangs_up_frees_all_its_samples(served, monkeypatch, stream):
    sequences, forward = capture(monkeypatch, Sequence), served.runners[0].forward
    served.runners[0].forward = lambda spans: threading.Event().wait(0.02) or forward(spans)
    fields = {"max_tokens": 2000, "n": 2, "extra_body": {"ignore_eos": True}}
    call = asyncio.create_task(served.complete("a", stream=stream, **fields))
    await eventually(lambda: sequences and sequences[0].usage.steps)
    if stream:
        await (await call).close()
    else:
        call.cancel()
    await eventually(lambda: all(each.ended for each in sequences))
    await eventually(lambda: all(each.pool.available == each.pool.size for each in served.runners))
    assert max(each.usage.completion_tokens for each in sequences) < 2000


async def test_a_failure_in_the_middle_of_a_stream_reaches_the_client(served):
    forward = served.runners[0].forward
    served.runners[0].forward = lambda spans: forward(spans) * (torch.nan if spans[0].start else 1)
    stream = await served.complete("a", stream=True, logprobs=0, temperature=0)
    await anext(stream)
    with pytest.raises(openai.APIError, match="not finite"):
        await anext(stream)
