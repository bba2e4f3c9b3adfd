"""How a service's process ends: on SIGTERM, and when its model thread fails."""

import asyncio
import http.client
import signal
import time
from contextlib import ExitStack, closing
from functools import partial

import aiohttp
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from draftwire import Client, Completion, RequestError
from tests.support.collector import collecting
from tests.support.compose import wait_until
from tests.support.lockstep import greedy
from tests.support.models import stock_greedy
from tests.support.processes import FREE_PORTS, SMALL_TREES, Service
from tests.support.services import running, verifier_settings
from tests.support.telemetry import roots
from verifier_svc import server
from verifier_svc.api.http.replies import CompletionReply

PROMPT = (9, 8, 7)
Health, UNAVAILABLE = health_pb2.HealthCheckResponse, grpc.StatusCode.UNAVAILABLE

# The command, with each pass after the warm-up first doing something more.
PATCHED = """
import time, torch
from draftwire.models.runner import ModelRunner
from draftwire_cli.__main__ import main
forward = ModelRunner.forward
def patched(self, spans):
    if spans[0].start:
        {}
    return forward(self, spans)
ModelRunner.forward = patched
main()
"""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def verifier(zoo, tmp_path, stack):
    """Starts one. Gives it, a client, and the stream of its health from SERVING on."""

    def start(each_pass, *options):
        code = PATCHED.format(each_pass)
        arguments = ("verifier", "--model", zoo.target, *FREE_PORTS, *options)
        service = stack.enter_context(Service(tmp_path / "log", *arguments, code=code))
        address = service.ports()["--port"]
        return service, stack.enter_context(Client(address)), watch(stack, address)

    return start


def watch(stack, address):
    channel = stack.enter_context(grpc.insecure_channel(address))
    health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
    assert next(health).status == Health.SERVING
    return health


def http_status(service, method, path, body=None):
    with closing(http.client.HTTPConnection(service.ports()["--http-port"])) as connection:
        connection.request(method, path, body)
        return connection.getresponse().status


def test_sigterm_finishes_live_streams_refuses_new_ones_and_flushes(
    zoo, verifier, stack, monkeypatch, tmp_path
):
    collector = stack.enter_context(collecting())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    go = tmp_path / "go"
    held = f"while not __import__('os').path.exists({str(go)!r}): time.sleep(0.01)"
    service, client, health = verifier(held, "--shutdown-grace", 3600)
    stream = client.stream(greedy(PROMPT, 40))
    chunks = [next(stream)]
    service.process.terminate()
    assert next(health).status == Health.NOT_SERVING
    service.process.terminate()  # as a supervisor may send it too
    with pytest.raises(RequestError, match="shutting down") as failure:
        client.generate(greedy(PROMPT, 1))
    assert failure.value.code == UNAVAILABLE
    assert http_status(service, "GET", "/health") == 503
    assert http_status(service, "POST", "/v1/completions", '{"prompt": "a"}') == 503

    go.touch()
    assert Completion.join([*chunks, *stream]).token_ids == stock_greedy(zoo.target, PROMPT, 40)
    assert service.process.wait(60) == 0
    assert len(roots(collector.traces.requests)[0].named("step")) == 39
    assert collector.metrics.requests


async def test_the_grace_covers_an_http_reply_that_is_still_to_be_written(zoo, monkeypatch):
    stop, whole, loop = asyncio.Event(), CompletionReply.whole, asyncio.get_running_loop()

    def slow(*arguments):
        loop.call_soon_threadsafe(stop.set)
        time.sleep(3)
        return whole(*arguments)

    monkeypatch.setattr(CompletionReply, "whole", slow)
    async with running(partial(server.serve, stop=stop), verifier_settings(zoo.target)) as ports:
        url, body = f"http://{ports['--http-port']}/v1/completions", {"prompt": "a"}
        async with aiohttp.request("POST", url, json=body) as response:
            assert (await response.json())["usage"]["completion_tokens"]


@pytest.mark.parametrize("grace", [0.5, 3600], ids=["grace-ends", "second-ctrl-c"])
def test_a_stream_that_outlasts_the_grace_gets_unavailable(verifier, stack, monkeypatch, grace):
    collector = stack.enter_context(collecting())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
    service, client, health = verifier("time.sleep(0.2)", "--shutdown-grace", grace)
    stream = client.stream(greedy(PROMPT, 2000))
    next(stream)
    service.process.send_signal(signal.SIGINT)
    assert next(health).status == Health.NOT_SERVING
    if grace > 1:
        service.process.send_signal(signal.SIGINT)
    with pytest.raises(RequestError, match="stopped before") as failure:
        list(stream)
    assert (failure.value.code, service.process.wait(60)) == (UNAVAILABLE, 0)
    [request] = roots(collector.traces.requests)
    assert request.attributes["error.type"] == "UNAVAILABLE"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise torch.AcceleratorError('CUDA error: an illegal access')", "an illegal access"),
        ("time.sleep(3600)", "longer than --step-timeout"),
    ],
    ids=["dies", "hangs"],
)
def test_a_failed_model_thread_turns_health_off_and_ends_the_process(verifier, fault, cause):
    service, client, health = verifier(fault, "--step-timeout", 2)
    with pytest.raises(RequestError) as failure:
        client.generate(greedy(PROMPT, 9))
    assert (failure.value.code, next(health).status) == (UNAVAILABLE, Health.NOT_SERVING)
    assert service.process.wait(60) == 1
    assert cause in service.log.read_text()


def test_serve_drains_with_its_drafter_and_only_ctrl_c_cuts_that_short(zoo, tmp_path, stack):
    models = ("--model", zoo.target, "--draft-model", zoo.draft, *SMALL_TREES)
    options = (*models, *FREE_PORTS, "--shutdown-grace", 600)
    service = stack.enter_context(Service(tmp_path / "log", "serve", *options))
    address = service.logged(r"ready on (\S+) ")[1]
    children, health = psutil.Process(service.process.pid).children(), watch(stack, address)
    client = stack.enter_context(Client(address))
    # The first answer is so large that it cannot end before it is read.
    unread = client.stream(greedy(PROMPT, 2000, samples=32, logprobs=20, plain=True))
    next(unread)
    stream = client.stream(greedy(PROMPT, 200))
    chunks = [next(stream)]
    service.process.terminate()
    assert next(health).status == Health.NOT_SERVING
    service.process.terminate()
    chunks += stream
    assert len(Completion.join(chunks).token_ids) == 200
    assert any(chunk.from_draft for chunk in chunks[-30:])
    assert service.process.poll() is None

    service.process.send_signal(signal.SIGINT)
    assert service.process.wait(60) == 0
    assert service.log.read_text().count("request ended") == 2  # so the verifier was not killed
    wait_until(lambda: not any(child.is_running() for child in children))
