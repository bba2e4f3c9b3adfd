"""Traces, as an OTLP receiver gets them. A service flushes its spans when it stops."""

import asyncio
import logging
import math
import os
import socket
import threading
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import pairwise

import aiohttp
import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from drafter_svc.methods.model import ModelDrafter
from draftwire import AsyncClient, Guide, Message, Request, RequestError, Sampling
from draftwire.backends.cpu.sampling import CpuSampler
from draftwire.errors import StartupError
from draftwire.models.runner import ModelRunner
from draftwire.serving.http import serving
from draftwire.telemetry.logs import Lines
from draftwire.telemetry.providers import Telemetry
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.collector import collecting
from tests.support.lockstep import greedy
from tests.support.models import stock_greedy
from tests.support.services import draftwire, running_drafter, running_verifier
from tests.support.telemetry import CALLER_SPAN, CALLER_TRACE, TRACEPARENT, roots
from verifier_svc.engine.sequence import Sequence
from verifier_svc.settings import Overlap
from verifier_svc.telemetry.trails import StepCap

PROMPT = (9, 8, 7)
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
def collector(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv(ENDPOINT, collector.endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield collector


@asynccontextmanager
async def pair(zoo, **options):
    async with (
        running_verifier(zoo.target, **options) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
        AsyncClient(ports["--port"]) as client,
    ):
        yield ports, client
        # The drafter has ended the spans of earlier requests by the time that it drafts for this.
        with unsampled():
            assert (await client.generate(greedy(PROMPT, 100))).usage.drafted_steps


def unsampled():
    return TracerProvider(ALWAYS_OFF).get_tracer("test").start_as_current_span("unsampled")


@pytest.mark.parametrize("overlap", [Overlap.OFF, Overlap.ON])
async def test_a_request_is_one_trace_across_the_caller_and_both_services(zoo, collector, overlap):
    async with pair(zoo, overlap=overlap) as (_, client):
        with TracerProvider().get_tracer("test").start_as_current_span("caller") as caller:
            answer = await client.generate(greedy(PROMPT, 100))
    [request], usage, ids = roots(collector.traces.requests), answer.usage, caller.context
    assert (request.trace, request.parent) == (f"{ids.trace_id:032x}", f"{ids.span_id:016x}")
    assert (request.service, request.name) == (
        "draftwire-verifier",
        f"text_completion {zoo.target}",
    )
    assert (
        request.attributes.items()
        >= {
            "gen_ai.request.max_tokens": 100,
            "gen_ai.request.temperature": 0.0,
            "gen_ai.usage.input_tokens": 3,
            "gen_ai.usage.output_tokens": 100,
            "gen_ai.response.finish_reasons": ["length"],
            "draftwire.omitted_steps": 0,
        }.items()
    )

    own = [each for each in request.children if each.service == request.service]
    steps = request.named("step")
    assert [each.name for each in own] == ["prepare", "queue", "prefill"] + ["step"] * len(steps)
    assert all(one.end == other.start for one, other in pairwise(own))
    assert request.start <= own[0].start < own[-1].end <= request.end
    assert [each.service for each in request.named("draft_prefill")] == ["draftwire-drafter"]

    assert [step.attributes["draftwire.step"] for step in steps] == [*range(1, usage.steps)]
    assert sum(step.attributes["draftwire.accepted"] for step in steps) == usage.accepted_tokens
    assert sum(step.attributes["draftwire.tree.nodes"] for step in steps) == usage.draft_tokens
    assert max(step.attributes["draftwire.tree.depth"] for step in steps) == 3
    assert {step.attributes["draftwire.batch.size"] for step in steps} == {1}
    for step in steps:
        load = step.named("forward")[0].attributes
        assert load.items() <= step.attributes.items()
        assert load["draftwire.batch.rows"] == 1 + load["draftwire.tree.nodes"]
        assert (load["draftwire.batch.prefill_rows"], load["draftwire.batch.context"] > 0) == (
            0,
            True,
        )
    drafted = [step for step in steps if step.attributes["draftwire.tree.nodes"]]
    assert len(drafted) == usage.drafted_steps > 0
    for step in drafted:
        [draft] = step.named("draft")
        names = [child.name for child in step.children if child is not draft]
        assert names == ["wait_for_tree", "forward", "verify", "rollback"]
        assert draft.service == "draftwire-drafter"
        assert draft.attributes["draftwire.ahead"] or step.start <= draft.start < step.end
    assert min(step.covered() for step in steps) >= 0.9


async def test_both_apis_continue_a_traceparent_and_name_the_request(zoo, collector, caplog):
    caplog.set_level(logging.INFO, "verifier_svc")
    body = {"model": zoo.target, "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    headers = {"traceparent": TRACEPARENT}
    async with (
        running_verifier(zoo.target) as ports,
        grpc.aio.insecure_channel(ports["--port"]) as channel,
    ):
        url = f"http://{ports['--http-port']}/v1/chat/completions"
        async with aiohttp.request("POST", url, json=body, headers=headers) as response:
            ids = [response.headers["x-request-id"]]
            assert (await response.json())["id"] == f"chatcmpl-{ids[0]}"
        generate = GenerationServiceStub(channel).Generate
        call = generate(GenerateRequest(prompt="a", max_tokens=2), metadata=[*headers.items()])
        assert [each async for each in call]
        ids.append((await call.trailing_metadata())["x-request-id"])
    spans = roots(collector.traces.requests)
    assert [each.attributes["gen_ai.operation.name"] for each in spans] == [
        "chat",
        "text_completion",
    ]
    assert [each.attributes["draftwire.request.id"] for each in spans] == ids
    assert {(each.trace, each.parent) for each in spans} == {(CALLER_TRACE, CALLER_SPAN)}
    logged = [each.fields for each in caplog.records if each.message == "request ended"]
    assert [(each["request_id"], each["trace_id"]) for each in logged] == [
        (each, CALLER_TRACE) for each in ids
    ]


async def test_each_sample_has_its_own_steps(zoo, collector):
    async with pair(zoo) as (_, client):
        sampling = Sampling(seed=2**64 - 1)  # beyond OTLP's integers
        answers = await client.generate_all(
            Request(PROMPT, max_tokens=30, sampling=sampling, samples=2)
        )
    [request] = roots(collector.traces.requests)
    samples = [step.attributes["draftwire.sample"] for step in request.named("step")]
    assert [samples.count(0), samples.count(1)] == [each.usage.steps - 1 for each in answers]
    assert request.attributes["gen_ai.usage.output_tokens"] == 60
    assert request.attributes["gen_ai.usage.input_tokens"] == len(PROMPT)


@pytest.mark.parametrize(
    ("cls", "method", "spans"),
    [
        (ModelDrafter, "draft", ["draft", "wait_for_tree"]),
        (ModelRunner, "forward", ["forward"]),
        (CpuSampler, "verify", ["verify"]),
        (Sequence, "commit", ["rollback"]),
    ],
    ids=["draft", "forward", "verify", "rollback"],
)
async def test_a_delay_shows_in_the_span_of_its_phase(
    zoo, collector, monkeypatch, cls, method, spans
):
    work = getattr(cls, method)
    async with pair(zoo) as (_, client):
        with monkeypatch.context() as patch:
            patch.setattr(cls, method, lambda *args: time.sleep(0.03) or work(*args))
            await client.generate(greedy(PROMPT, 60))
    [request] = roots(collector.traces.requests)
    drafted = [
        child for step in request.named("step") if step.named("draft") for child in step.children
    ]
    for name in spans:
        assert min(each.end - each.start for each in drafted if each.name == name) >= 29e6


async def test_the_log_gives_the_cause_of_our_own_failure(zoo, monkeypatch, caplog):
    forward = ModelRunner.forward
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        monkeypatch.setattr(ModelRunner, "forward", lambda *args: forward(*args) * math.nan)
        with pytest.raises(RequestError):
            await client.generate(greedy(PROMPT, 5))
    [fields] = [each.fields for each in caplog.records if each.message == "request ended"]
    assert "not finite" in fields["cause"]
    assert fields["prompt_tokens"] == len(PROMPT)


async def test_steps_past_the_cap_are_counted_and_leave_no_orphan(zoo, collector, monkeypatch):
    monkeypatch.setattr("verifier_svc.telemetry.trails.SLOW", float("inf"))
    async with pair(zoo, max_step_spans=5) as (_, client):
        answer = await client.generate(greedy(PROMPT, 100))
    [request] = roots(collector.traces.requests)
    assert [step.attributes["draftwire.step"] for step in request.named("step")] == [1, 2, 3, 4, 5]
    assert request.attributes["draftwire.omitted_steps"] == answer.usage.steps - 6


def test_past_the_cap_only_slow_steps_are_kept():
    cap, seconds = StepCap(2), [1, 1, 1, 1.5, 5, 1, 1]
    assert [*map(cap.keeps, seconds)] == [True, True, False, False, True, False, False]
    assert cap.omitted == 4
    assert sum(map(cap.keeps, [5] * 100)) < 10  # a lasting change becomes the usual


async def test_a_refusal_is_an_error_and_a_cancellation_is_not(zoo, collector):
    async with pair(zoo) as (_, client):
        with pytest.raises(RequestError):
            await client.generate(Request([999]))
        async with aclosing(client.stream(greedy(PROMPT, 2000))) as stream:
            await anext(stream)
    refused, cancelled = roots(collector.traces.requests)
    assert (refused.failed, refused.attributes["error.type"]) == (True, "INVALID_ARGUMENT")
    assert (cancelled.failed, cancelled.attributes["error.type"]) == (False, "CANCELLED")
    assert cancelled.named("prefill")


async def test_no_text_of_a_request_reaches_spans_or_logs(zoo, collector, caplog):
    caplog.set_level(logging.INFO)
    secret = "swordfish"
    asked = Request([Message("user", secret)], max_tokens=20, stop=[secret * 2], cache_salt=secret)
    async with pair(zoo) as (ports, client):
        guided = replace(asked, guide=Guide(regex=secret), stop_token_ids=[0])
        assert (await client.generate(guided)).text == secret
        with pytest.raises(RequestError, match=secret):
            await client.generate(replace(guided, guide=Guide(regex=f"({secret}")))
        url = f"http://{ports['--http-port']}/v1/completions"
        async with aiohttp.request("POST", url, json={"model": secret, "prompt": "a"}) as response:
            assert secret in await response.text()
        reader, writer = await asyncio.open_connection(*ports["--http-port"].split(":"))
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{secret} {secret}\r\n\r\n".encode())
        assert b" 400 " in await reader.read()
        writer.close()
    assert len(roots(collector.traces.requests)) == 3
    assert not any(
        secret.encode() in each.SerializeToString() for each in collector.traces.requests
    )
    logs = "\n".join(map(Lines("verifier", as_json=True).format, caplog.records))
    assert "request ended" in logs
    assert secret not in logs


@pytest.mark.parametrize("exporting", [True, False])
async def test_generate_prints_its_trace_only_if_it_exports(zoo, collector, exporting):
    variables = os.environ | ({} if exporting else {ENDPOINT: ""})
    async with running_verifier(zoo.target) as ports:
        arguments = ("generate", "hi", "--address", ports["--port"], "--max-tokens", 3)
        result = await asyncio.to_thread(draftwire, *arguments, env=variables)
    [root] = roots(collector.traces.requests)
    assert (f"trace {root.trace}" in result.stderr) == exporting
    assert root.service == ("draftwire-client" if exporting else "draftwire-verifier")
    assert root.children


async def test_a_collector_that_never_answers_holds_nothing_up(zoo, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(ENDPOINT, f"http://127.0.0.1:{silent.getsockname()[1]}")
        # Whatever waited for an export would outlast the test. The queue overflows, too.
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
        monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4")
        async with asyncio.timeout(25), pair(zoo) as (_, client):
            answer = await client.generate(greedy(PROMPT, 60))
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 60)


@pytest.mark.parametrize(
    "variables",
    [{ENDPOINT: ""}, {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}],
    ids=["no-endpoint", "none"],
)
def test_no_exporter_starts_unless_one_is_asked_for(collector, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    before = set(threading.enumerate())
    telemetry = Telemetry("verifier")
    assert set(threading.enumerate()) <= before
    assert not telemetry.tracer.start_span("any").is_recording()


async def test_the_standard_variables_choose_the_protocol_and_the_name(monkeypatch):
    received, app = [], web.Application()

    async def receive(request):
        received.append(ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()

    app.router.add_post("/v1/traces", receive)
    async with serving(app, Telemetry("collector"), "127.0.0.1", 0) as address:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv(ENDPOINT, f"http://{address}")
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "renamed")
        async with Telemetry("verifier") as telemetry:
            telemetry.tracer.start_span("any").end()
    assert [(span.service, span.name) for span in roots(received)] == [("renamed", "any")]

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(StartupError, match="grpc or http/protobuf, not http/json"):
        Telemetry("verifier")
