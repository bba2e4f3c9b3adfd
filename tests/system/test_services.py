"""The gRPC surface of both services."""

import asyncio
import json
import math
import shutil
import socket
import threading
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from draftwire import (
    AsyncClient,
    Client,
    Completion,
    Guide,
    Message,
    ModelInfo,
    Request,
    RequestError,
    Sampling,
)
from draftwire.backends.cpu.executor import CpuExecutor
from draftwire.errors import StartupError
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Hello
from draftwire.protocol.wire.speculation import encode_hello
from draftwire.sampling.grammar import compiler
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from draftwire.v1.speculation_pb2 import SpeculateRequest
from draftwire.v1.speculation_pb2_grpc import SpeculationServiceStub
from tests.support.lockstep import greedy
from tests.support.models import byte_tokenizer, stock_greedy
from tests.support.services import capture, eventually, running_drafter, running_verifier
from verifier_svc.engine.sequence import Sequence
from verifier_svc.speculation.drafters import DrafterPool

Code = grpc.StatusCode
PROMPT = (9, 8, 7)


async def health_of(address, service=""):
    async with grpc.aio.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        response = await health_pb2_grpc.HealthStub(channel).Check(request)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


async def services_at(address):
    async with grpc.aio.insecure_channel(address) as channel:
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([request])
        [response] = [each async for each in call]
    return {service.name for service in response.list_services_response.service}


@pytest.fixture
async def pair(zoo, monkeypatch):
    """Both services' ports, a client, and the two models."""
    runners = capture(monkeypatch, ModelRunner)
    async with (
        running_verifier(zoo.target) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]) as drafter,
        AsyncClient(ports["--port"]) as client,
    ):
        yield ports | {"drafter": drafter["--port"]}, client, runners


async def test_a_stream_marks_drafted_tokens_and_ends_with_its_counts(zoo, pair):
    _, client, _ = pair
    chunks = [chunk async for chunk in client.stream(greedy(PROMPT, 60))]
    result, expected = Completion.join(chunks), stock_greedy(zoo.target, PROMPT, 60)
    assert result.token_ids == expected
    assert result.text == byte_tokenizer().decode(expected, skip_special_tokens=True)
    drafted = sum(len(chunk.token_ids) for chunk in chunks if chunk.from_draft)
    assert drafted == result.usage.accepted_tokens > 0
    assert not any(chunk.usage or chunk.finish_reason for chunk in chunks[:-1])


async def test_an_end_token_is_in_the_ids_but_not_in_the_text(zoo):
    answer = stock_greedy(zoo.target, PROMPT, 60)[:4]
    async with (
        running_verifier(zoo.model(eos_token_id=answer[-1])) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        result = await client.generate(greedy(PROMPT, 60))
    assert (result.token_ids, result.finish_reason) == (answer, "stop")
    assert result.text == byte_tokenizer().decode(answer[:-1])


async def test_the_blocking_client_sends_a_conversation(pair):
    ports, async_client, _ = pair
    turns = [Message("system", "a"), Message("user", "é")]
    request = greedy(turns, 9, return_prompt_token_ids=True)
    with Client(ports["--port"]) as client:
        result = await asyncio.to_thread(client.generate, request)
    assert byte_tokenizer().decode(result.prompt_token_ids) == "[system]a[user]é[assistant]"
    assert result.token_ids == (await async_client.generate(request)).token_ids


@pytest.mark.parametrize("kind", ["async", "blocking", "deadline"])
async def test_cancelling_stops_the_work_and_frees_pages_on_both_services(pair, monkeypatch, kind):
    ports, client, runners = pair
    sequences, request = capture(monkeypatch, Sequence), greedy(PROMPT, 2000)
    forward = runners[0].forward
    runners[0].forward = lambda spans: threading.Event().wait(0.02) or forward(spans)

    def all_free():
        return [runner.pool.available == runner.pool.size for runner in runners]

    if kind == "async":
        async with aclosing(client.stream(request)) as stream:
            await anext(stream)
            await eventually(lambda: not any(all_free()))
    elif kind == "blocking":
        with Client(ports["--port"]) as blocking:
            stream = blocking.stream(request)
            await asyncio.to_thread(next, stream)
            stream.close()
            await eventually(lambda: sequences[0].ended)
    else:
        with pytest.raises(RequestError) as failure:
            await client.generate(request, timeout=1)
        assert failure.value.code == Code.DEADLINE_EXCEEDED
    await eventually(lambda: sequences[0].ended and all(all_free()))
    assert sequences[0].usage.completion_tokens < 2000


def sampled(**settings):
    return {"prompt": "a", "sampling": pb.Sampling(**settings)}


def chat(role):
    return {"messages": [pb.Message(role=role, content="a")]}


BAD_REQUESTS = [
    ("one of prompt, messages and token_ids", {}),
    ("the prompt is empty", {"prompt": ""}),
    ("exactly one of", {"prompt": "a", "token_ids": [1]}),
    ("exactly one of", {"prompt": ""} | chat("user")),
    ("needs a role", chat("")),
    ("no tools", chat("tool")),
    ("token id 259", {"token_ids": [1, 259]}),
    ("token id -1", {"token_ids": [-1, 1]}),
    ("context of 2048", {"prompt": "a" * 2048}),
    ("max_tokens", {"prompt": "a", "max_tokens": 0}),
    ("temperature", sampled(temperature=-1)),
    ("temperature", sampled(temperature=math.nan)),
    ("temperature", sampled(temperature=math.inf)),
    ("top_k", sampled(top_k=-1)),
    ("top_p", sampled(top_p=0)),
    ("top_p", sampled(top_p=1.1)),
    ("min_p", sampled(min_p=2)),
    ("repetition_penalty", sampled(repetition_penalty=0)),
    ("presence_penalty", sampled(presence_penalty=math.nan)),
    ("frequency_penalty", sampled(frequency_penalty=3)),
    ("logit_bias for token 1", sampled(logit_bias={1: math.inf})),
    ("token id 259 in logit_bias", sampled(logit_bias={259: 1})),
    ("token id -1 in stop_token_ids", {"prompt": "a", "stop_token_ids": [-1]}),
    ("length of a stop string", {"prompt": "a", "stop": [""]}),
    ("number of stop strings", {"prompt": "a", "stop": ["a"] * 65}),
    ("min_tokens must be from 0 to 2", {"prompt": "a", "min_tokens": 3, "max_tokens": 2}),
    ("logprobs", {"prompt": "a", "logprobs": 21}),
    ("samples", {"prompt": "a", "samples": 0}),
    ("exactly one of json_schema", {"prompt": "a", "guide": pb.Guide()}),
    ("cannot be compiled", {"prompt": "a", "guide": pb.Guide(json_schema='{"type": "foo"}')}),
]


async def test_bad_requests_get_invalid_argument_with_the_cause(pair):
    ports, client, _ = pair
    async with grpc.aio.insecure_channel(ports["--port"]) as channel:
        for cause, fields in BAD_REQUESTS:
            call = GenerationServiceStub(channel).Generate(pb.GenerateRequest(**fields))
            assert await call.code() == Code.INVALID_ARGUMENT, cause
            assert cause in await call.details()
    assert (await client.generate(greedy("a" * 2047, 5))).usage.completion_tokens == 1


async def test_both_clients_get_the_models_description(zoo, pair):
    ports, client, _ = pair
    with Client(ports["--port"]) as blocking:
        info = await asyncio.to_thread(blocking.model_info)
    limits = {"vocab_size": 259, "max_context": 2048}
    assert info == ModelInfo(name=zoo.target, **limits, eos_token_ids=(), has_chat_template=True)
    assert info == await client.model_info()


async def test_samples_differ_and_the_first_is_the_answer_of_a_request_for_one(pair):
    _, client, _ = pair
    request = Request(PROMPT, max_tokens=20, sampling=Sampling(seed=4), logprobs=1)
    answers = await client.generate_all(replace(request, samples=3))
    assert len({answer.token_ids for answer in answers}) == 3
    assert answers[0].logprobs == (await client.generate(replace(request, plain=True))).logprobs
    for answer in answers:
        assert tuple(each.token_id for each in answer.logprobs) == answer.token_ids


@pytest.mark.parametrize("service", ["verifier", "drafter"])
async def test_a_guide_that_is_slow_to_compile_stalls_no_stream(pair, monkeypatch, service):
    _, client, _ = pair
    source, calls, go = compiler._source, [], threading.Event()
    held = 1 if service == "verifier" else 2

    def slow(guide):
        calls.append(guide)
        assert len(calls) != held or go.wait(60)
        return source(guide)

    monkeypatch.setattr(compiler, "_source", slow)
    request = greedy(PROMPT, 500, guide=Guide(regex="[a-z]{400}"), stop_token_ids=[0])
    guided = asyncio.create_task(client.generate(request))
    await eventually(lambda: len(calls) == held)
    assert (await client.generate(greedy(PROMPT, 200))).usage.accepted_tokens > 0
    if service == "drafter":
        assert (await guided).usage.drafted_steps == 0
    go.set()
    assert len((await guided).text) == 400
    assert (await client.generate(request)).usage.accepted_tokens > 0


async def test_each_port_has_health_and_lists_only_its_own_service(pair):
    ports = {option: address for option, address in pair[0].items() if option != "--http-port"}
    standard = {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}
    assert {port: await services_at(at) - standard for port, at in ports.items()} == {
        "--port": {"draftwire.v1.GenerationService"},
        "--draft-port": {"draftwire.v1.SpeculationService"},
        "drafter": set(),
    }
    assert [await health_of(address) for address in ports.values()] == ["SERVING"] * 3
    assert await health_of(ports["--port"], "draftwire.v1.GenerationService") == "SERVING"


async def test_health_is_off_until_warm_up_ends_and_answers_during_a_pass(zoo, monkeypatch):
    run, entered, go = CpuExecutor.run, threading.Event(), threading.Event()

    def held(executor, *arguments):
        entered.set()
        go.wait(60)
        return run(executor, *arguments)

    monkeypatch.setattr(CpuExecutor, "run", held)
    async with (
        running_verifier(zoo.target, until_ready=False) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        await eventually(entered.is_set)
        assert await health_of(ports["--port"]) == "NOT_SERVING"
        with pytest.raises(RequestError, match="still loading") as failure:
            await client.generate(Request("a"))
        assert failure.value.code == Code.UNAVAILABLE
        go.set()
        while await health_of(ports["--port"]) != "SERVING":  # noqa: ASYNC110 - as a probe polls
            await asyncio.sleep(0.01)

        entered.clear()
        go.clear()
        answer = asyncio.create_task(client.generate(greedy(PROMPT, 1)))
        await eventually(entered.is_set)
        assert await health_of(ports["--port"]) == "SERVING"
        go.set()
        await answer


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
async def test_grpcurl_lists_and_calls_generate(zoo, pair):
    async def grpcurl(*arguments):
        process = await asyncio.create_subprocess_exec(
            "grpcurl", "-plaintext", *arguments, stdout=asyncio.subprocess.PIPE
        )
        return (await process.communicate())[0].decode()

    address, method = pair[0]["--port"], "draftwire.v1.GenerationService"
    calls = "Detokenize", "Generate", "GetModelInfo", "Tokenize"
    assert (await grpcurl(address, "list", method)).split() == [f"{method}.{e}" for e in calls]
    request = {"token_ids": PROMPT, "max_tokens": 1, "sampling": {"temperature": 0}}
    response = json.loads(await grpcurl("-d", json.dumps(request), address, f"{method}/Generate"))
    assert tuple(response["token_ids"]) == stock_greedy(zoo.target, PROMPT, 1)
    assert response["finish_reason"] == "FINISH_REASON_LENGTH"


@pytest.mark.parametrize(
    ("port", "option"),
    [("port", "--port"), ("draft_port", "--draft-port"), ("http_port", "--http-port")],
)
async def test_a_port_held_by_another_grpc_server_is_refused(zoo, pair, port, option):
    busy = int(pair[0]["--port"].rpartition(":")[2])
    with pytest.raises(StartupError, match=f"{busy}: {option} is in use"):
        await AsyncExitStack().enter_async_context(running_verifier(zoo.target, **{port: busy}))


async def test_another_tokenizer_of_the_same_size_is_refused_on_both_sides(zoo, pair, caplog):
    stranger = running_drafter(zoo.model(reverse=True), pair[0]["--draft-port"])
    with pytest.raises(StartupError, match="tokenizer differs"):
        await AsyncExitStack().enter_async_context(stranger)
    assert "tokenizer differs" in caplog.text


async def test_a_drafter_that_dials_the_clients_port_is_told_so(zoo, pair):
    with pytest.raises(StartupError, match="not a verifier's --draft-port"):
        await AsyncExitStack().enter_async_context(running_drafter(zoo.draft, pair[0]["--port"]))


@pytest.mark.parametrize(
    ("first", "code", "reason"),
    [
        (SpeculateRequest(), Code.INVALID_ARGUMENT, "must be a hello"),
        (
            encode_hello(Hello("", 9, 9, 9, protocol_version=2)),
            Code.FAILED_PRECONDITION,
            "2, not 1",
        ),
    ],
    ids=["no-hello", "other-version"],
)
async def test_a_bad_handshake_ends_the_stream_with_the_reason(pair, first, code, reason):
    async with grpc.aio.insecure_channel(pair[0]["--draft-port"]) as channel:
        call = SpeculationServiceStub(channel).Speculate(iter([first]))
        assert await call.code() == code
        assert reason in await call.details()


async def test_a_drafter_may_start_first_and_outlive_a_verifier(zoo):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    async with running_drafter(zoo.draft, f"127.0.0.1:{port}", until_ready=False):
        for _ in range(2):
            async with (
                asyncio.timeout(60),
                running_verifier(zoo.target, draft_port=port) as ports,
                AsyncClient(ports["--port"]) as client,
            ):
                while not (result := await client.generate(greedy(PROMPT, 60))).usage.draft_tokens:
                    pass
            assert result.token_ids == stock_greedy(zoo.target, PROMPT, 60)


async def test_a_stream_survives_the_loss_of_its_drafter(zoo, monkeypatch):
    pools = capture(monkeypatch, DrafterPool)
    async with (
        asyncio.timeout(120),
        running_verifier(zoo.target, draft_timeout=3600) as ports,  # so that it cannot help
        AsyncClient(ports["--port"]) as client,
    ):
        async with running_drafter(zoo.draft, ports["--draft-port"]):
            stream, chunks = client.stream(greedy(PROMPT, 1000)), []
            while not (chunks and chunks[-1].from_draft):
                chunks.append(await anext(stream))
        chunks += [chunk async for chunk in stream]
        plain = await client.generate(greedy(PROMPT, 1000))
    assert Completion.join(chunks).token_ids == plain.token_ids
    assert not any(chunk.from_draft for chunk in chunks[-50:])
    assert not pools[0].connections
