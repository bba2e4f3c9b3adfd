"""Clients that vanish, stop reading, or send a request that fails."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from draftwire import AsyncClient, Completion, Request, RequestError, Sampling
from draftwire.models.runner import ModelRunner
from tests.support.lockstep import Lockstep, greedy, model_drafter
from tests.support.models import stock_greedy
from tests.support.processes import Proxy
from tests.support.services import capture, eventually, running_drafter, running_verifier
from verifier_svc.api import admission
from verifier_svc.engine.engine import Engine
from verifier_svc.engine.sequence import Sequence

PROMPT = (9, 8, 7)


def is_free(runner):
    return runner.pool.available == runner.pool.size


def test_a_cancelled_sequence_frees_its_pages_on_both_sides_within_a_turn(zoo):
    pair, method = Lockstep(zoo.target), model_drafter(zoo.draft)
    pair.attach(method)
    answer = pair.submit(greedy(PROMPT, 100))
    for _ in range(6):
        pair.step()
    assert not any(map(is_free, (pair.target, method.model)))
    pair.engine.scheduler.end(answer.sequence)
    pair.step()
    assert is_free(pair.target)
    assert is_free(method.model)


async def test_keepalive_finds_a_client_that_vanished_without_a_word(zoo, monkeypatch):
    runners, sequences = capture(monkeypatch, ModelRunner), capture(monkeypatch, Sequence)
    async with (
        running_verifier(zoo.target, keepalive=1) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
    ):
        forward = runners[0].forward
        runners[0].forward = lambda spans: threading.Event().wait(0.2) or forward(spans)
        with Proxy(ports["--port"]) as proxy:
            async with AsyncClient(proxy.address) as client:
                answer = asyncio.create_task(client.generate(greedy(PROMPT, 2000)))
                await eventually(lambda: not any(map(is_free, runners)))
                proxy.delay = None
                async with asyncio.timeout(15):  # before the client's own ping gives up
                    await eventually(lambda: sequences[0].ended and all(map(is_free, runners)))
                answer.cancel()


async def test_a_client_that_stops_reading_is_parked_and_loses_nothing(zoo, monkeypatch):
    monkeypatch.setattr(admission, "MOST_UNREAD", 64)
    runners, engines = capture(monkeypatch, ModelRunner), capture(monkeypatch, Engine)
    inboxes = capture(monkeypatch, admission.Inbox)
    request = Request(PROMPT, max_tokens=400, sampling=Sampling(seed=1), samples=5, logprobs=200)
    async with (
        running_verifier(zoo.target, max_batch=4, max_logprobs=200) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
        AsyncClient(ports["--port"]) as client,
        aclosing(client.stream(request)) as stream,
    ):
        chunks, scheduler = [await anext(stream)], engines[0].scheduler
        await eventually(lambda: scheduler.parked and all(map(is_free, runners)))
        other = await client.generate(greedy(PROMPT, 40))
        assert other.token_ids == stock_greedy(zoo.target, PROMPT, 40)
        assert scheduler.parked
        assert inboxes[0]._events.qsize() < 400
        chunks += [chunk async for chunk in stream]
        plain = await client.generate_all(replace(request, plain=True, logprobs=None))
    answers = Completion.join_all(chunks)
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    assert not scheduler.preemptions


async def test_a_client_that_stops_reading_loses_its_place_only_to_a_full_queue(zoo, monkeypatch):
    monkeypatch.setattr(admission, "MOST_UNREAD", 8)
    monkeypatch.setattr(admission, "STALLED_SECONDS", 3600)
    engines, inboxes = capture(monkeypatch, Engine), capture(monkeypatch, admission.Inbox)
    async with (
        running_verifier(zoo.target, max_batch=1, max_queue=0, max_logprobs=200) as ports,
        AsyncClient(ports["--port"]) as client,
        aclosing(client.stream(greedy(PROMPT, 2000, logprobs=200))) as stream,
    ):
        await anext(stream)
        await eventually(lambda: engines[0].scheduler.parked)
        with pytest.raises(RequestError, match="the queue is full"):
            await client.generate(greedy(PROMPT, 1))
        monkeypatch.setattr(admission, "STALLED_SECONDS", 2)
        await eventually(lambda: engines[0].scheduler.parked and inboxes[0].is_stalled)
        assert await client.generate(greedy(PROMPT, 1))
        assert not engines[0].scheduler.parked
        with pytest.raises(RequestError, match="was not read"):
            _ = [chunk async for chunk in stream]


async def test_a_finished_call_is_freed_with_no_garbage_collection(zoo, monkeypatch, request):
    made = capture(monkeypatch, Sequence)
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        gc.disable()
        request.addfinalizer(gc.enable)
        await client.generate(greedy(PROMPT, 3))
        first = weakref.ref(made.pop())
        await client.generate(greedy(PROMPT, 3))
        await eventually(lambda: first() is None)


async def test_a_fault_off_the_model_thread_is_internal_and_quotes_nothing(zoo, monkeypatch):
    def fail(prompt, *_, **__):
        raise OSError(prompt)

    monkeypatch.setattr("verifier_svc.api.preparation.require_fit", fail)
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        with pytest.raises(RequestError, match=r"on this request, with OSError$") as failure:
            await client.generate(Request("swordfish"))
    assert failure.value.code == grpc.StatusCode.INTERNAL


def test_a_parked_sequence_can_be_cancelled(zoo):
    pair = Lockstep(zoo.target)
    answer, scheduler = pair.submit(greedy(PROMPT, 9)), pair.engine.scheduler
    scheduler.set_paused([answer.sequence], True)
    pair.run()
    scheduler.end(answer.sequence)
    scheduler.set_paused([answer.sequence], False)
    pair.run()
    assert (answer.steps, scheduler.parked) == ([], [])


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [ValueError, Panic])
@pytest.mark.parametrize("where", ["processor.for_row", "reader.read"])
def test_an_exception_in_one_request_fails_that_request_alone(zoo, where, error):
    def fail(*_, **__):
        raise error("swordfish")

    pair, method = Lockstep(zoo.target), model_drafter(zoo.draft)
    pair.attach(method)
    bad, good = pair.submit(greedy(PROMPT, 40, min_tokens=40)), pair.submit(greedy(PROMPT, 40))
    for _ in range(4):
        pair.step()
    part, name = where.split(".")
    setattr(getattr(bad.sequence, part), name, fail)
    pair.run()
    assert good.tokens == stock_greedy(zoo.target, PROMPT, 40)
    assert isinstance(failure := bad.steps[-1], RequestError)
    assert failure.code == grpc.StatusCode.INTERNAL
    assert "swordfish" not in str(failure)
    assert is_free(pair.target)
    assert is_free(method.model)


async def test_an_old_connection_is_replaced_without_failing_its_stream(zoo, monkeypatch):
    runners, connections = capture(monkeypatch, ModelRunner), []
    connect = Proxy._connect
    monkeypatch.setattr(Proxy, "_connect", lambda *given: connections.append(1) or connect(*given))
    async with running_verifier(zoo.target, max_connection_age=1) as ports:
        forward = runners[0].forward
        runners[0].forward = lambda spans: threading.Event().wait(0.06) or forward(spans)
        with Proxy(ports["--port"]) as proxy:
            async with AsyncClient(proxy.address) as client:
                answer = await client.generate(greedy(PROMPT, 40))
                await client.model_info()
    assert answer.token_ids == stock_greedy(zoo.target, PROMPT, 40)
    assert len(connections) > 1


STRANGER = """
import sys, grpc
from draftwire.v1 import generation_pb2 as pb, generation_pb2_grpc as rpc
assert pb.__file__.startswith(sys.path[0]) and "draftwire.client" not in sys.modules
stub = rpc.GenerationServiceStub(grpc.insecure_channel(sys.argv[1]))
request = pb.GenerateRequest(token_ids=[9, 8, 7], max_tokens=40, sampling={"temperature": 0})
print(*(token for each in stub.Generate(request) for token in each.token_ids))
"""


async def test_a_client_generated_from_the_proto_files_alone_works(zoo, tmp_path):
    def run(*arguments):
        # -S leaves out the hook by which an editable install would supply our own package.
        paths = {"PYTHONPATH": f"{tmp_path}:{Path(grpc.__file__).parents[1]}"}
        return subprocess.check_output([sys.executable, "-S", "-P", *arguments], env=paths)

    proto = Path(__file__).parents[2] / "proto"
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    run("-m", "grpc_tools.protoc", f"-I{proto}", *outputs, "draftwire/v1/generation.proto")
    (tmp_path / "draftwire/__init__.py").touch()
    async with running_verifier(zoo.target) as ports:
        printed = await asyncio.to_thread(run, "-c", STRANGER, ports["--port"])
    assert tuple(map(int, printed.split())) == stock_greedy(zoo.target, PROMPT, 40)
