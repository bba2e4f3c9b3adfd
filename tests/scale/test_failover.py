"""A stream that breaks goes on at another replica, with nothing lost or repeated."""

import asyncio
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from dataclasses import replace
from unittest.mock import Mock
from urllib.request import urlopen

import grpc
import pytest

from draftwire import AsyncClient, Client, Guide, Request, RequestError, Sampling
from draftwire.client.failover import Failover
from draftwire.serving.listener import Listener
from tests.support.compose import wait_until
from tests.support.lockstep import GREEDY, Lockstep, greedy, model_drafter
from tests.support.models import END
from tests.support.processes import FREE_PORTS, SMALL_TREES, Proxy, Service
from tests.support.services import running_verifier

PROMPT = (9, 8, 7)
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
KINDS = {
    "greedy": {"sampling": GREEDY},
    "penalties": {"sampling": Sampling(seed=1, **PENALTIES), "logprobs": 2},
    "characters-of-several-tokens": {
        "sampling": Sampling(seed=2),
        "guide": Guide(regex="([a-d][é🙂中]){400}"),
        "stop_token_ids": [END],
    },
    "stop-string-often-begun": {
        "sampling": Sampling(seed=3, temperature=5),
        "guide": Guide(regex="[ab]{2000}"),
        "stop_token_ids": [END],
        "stop": ["abab"],
        "min_tokens": 12,
    },
}
# The command, with each pass held up for as long as a file exists.
SLOWED = """
import os, sys, time
from draftwire.models.runner import ModelRunner
from draftwire_cli.__main__ import main
brake, forward = sys.argv.pop(1), ModelRunner.forward
ModelRunner.forward = lambda *call: (time.sleep(0.1 * os.path.exists(brake)), forward(*call))[1]
main()
"""


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_resumes_from_any_of_its_tokens(zoo, kind):
    first, second = Lockstep(zoo.target), Lockstep(zoo.target)
    second.attach(model_drafter(zoo.draft))
    request = Request(PROMPT, max_tokens=40, **KINDS[kind])
    [whole] = first.run(request)
    tokens, texts = whole.tokens, [each.text for each in whole.pieces]
    rests = second.run(*(replace(request, resume=[tokens[:cut]]) for cut in range(len(tokens))))
    for cut, rest in enumerate(rests):
        assert (
            rest.output
            == (
                tokens[cut:],
                ("".join(texts[cut:]), "", [], 0),  # with no reasoning and no calls
                whole.scores[cut:],
                "stop" if request.stop else "length",
            )
        )
        assert rest.usage.completion_tokens == len(tokens)
        assert rest.usage.cached_tokens <= rest.usage.prompt_tokens == len(PROMPT)


async def test_a_sample_that_had_ended_gives_nothing_and_a_wrong_resume_is_refused(zoo):
    request = Request(PROMPT, max_tokens=5, samples=3, sampling=Sampling(seed=0))
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        whole = [each.token_ids for each in await client.generate_all(request)]
        rests = await client.generate_all(replace(request, resume=[whole[0], (), whole[2][:2]]))
        assert [each.token_ids for each in rests] == [whole[1], whole[2][2:]]
        assert not await client.generate_all(replace(request, resume=whole))
        grammar = {"guide": Guide(regex="a+"), "stop_token_ids": [END]}
        for wrong, cause in (
            ({"resume": [[1] * 6]}, "past the end"),
            ({"resume": [[259]]}, "259 in resume"),
            ({"resume": [[1]], **grammar}, "its guide failed"),
        ):
            with pytest.raises(RequestError, match=cause):
                await client.generate(greedy(PROMPT, 5, **wrong))
        with pytest.raises(RequestError, match="no tokens left"):
            await client.generate(greedy(PROMPT, 5, resume=[[1] * 5]))
    with pytest.raises(RequestError, match="resume must be the number of samples, not 1"):
        replace(request, resume=[[1]])


async def test_a_stream_outlives_any_number_of_cuts_but_not_its_last_replica(zoo):
    request, tokens = greedy(PROMPT, 800), []
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as direct:
        with Proxy(ports["--port"]) as proxy:
            async with AsyncClient(proxy.address) as client:
                async for chunk in client.stream(request):
                    tokens += chunk.token_ids
                    if len(tokens) % 100 == 0:
                        proxy.cut()
                assert chunk.usage.steps < 400
                assert tuple(tokens) == (await direct.generate(request)).token_ids

                async with aclosing(client.stream(request)) as chunks:
                    await anext(chunks)
                    proxy.target = None
                    proxy.cut()
                    with pytest.raises(RequestError) as failure:
                        _ = [each async for each in chunks]
    assert failure.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_break_near_the_deadline_is_no_reason_to_give_up(monkeypatch):
    broken, now = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None, "cut"), [0]
    monkeypatch.setattr("draftwire.client.failover.time", Mock(monotonic=lambda: now[0]))
    failover = Failover(Request("a"), timeout=0.25)
    assert [failover.pause_after(broken) for _ in range(4)] == [0, 0.1, 0.125, 0.125]
    now[0] = 1
    assert failover.pause_after(broken) == 0
    assert failover.time_left() < 0


async def test_a_call_that_the_server_cancels_is_tried_again_but_not_a_closed_clients():
    calls, listener = [], Listener()

    async def generate(_, context):
        calls.append(context)
        if len(calls) == 1:
            await context.abort(grpc.StatusCode.CANCELLED)
        yield b""
        await asyncio.Event().wait()

    handlers = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    service = grpc.method_handlers_generic_handler("draftwire.v1.GenerationService", handlers)
    listener.server.add_generic_rpc_handlers([service])
    async with listener.listening("127.0.0.1", 0, "--port", None) as address:
        await listener.set_serving()
        with Client(address) as client:
            await asyncio.to_thread(next, stream := client.stream(Request("a")))
        with pytest.raises(RequestError, match="client was closed"):
            next(stream)
    assert len(calls) == 2


async def test_no_call_goes_to_a_replica_that_is_not_serving(zoo, monkeypatch):
    monkeypatch.setattr("draftwire.client.failover.PAUSES", ())
    async with running_verifier(zoo.target) as ready:
        loading = Listener()
        async with (
            loading.listening("127.0.0.1", 0, "--port", None) as address,
            AsyncClient(f"ipv4:{address},{ready['--port']}") as client,
        ):
            answers = await asyncio.gather(*map(client.generate, [greedy(PROMPT, 2)] * 20))
    assert len({each.token_ids for each in answers}) == 1


def gauge(address, name):
    text = urlopen(f"http://{address}/metrics").read().decode()
    return sum(map(float, re.findall(rf"^draftwire_{name}\b\S* (\S+)", text, re.M)))


def test_every_answer_is_whole_and_unchanged_when_a_verifier_and_a_drafter_are_killed(
    zoo, tmp_path
):
    kinds = [kind | {"min_tokens": 280} for kind in KINDS.values()]
    kinds += [{"sampling": Sampling(seed=seed), "samples": 1 + seed % 3} for seed in range(8)]
    requests = [Request([n, *PROMPT], max_tokens=300, **kind) for n, kind in enumerate(kinds)]
    brake = tmp_path / "brake"
    with ExitStack() as stack, ThreadPoolExecutor(len(requests)) as threads:

        def start(name, *arguments, **options):
            return stack.enter_context(Service(tmp_path / name, *arguments, **options))

        own = (brake, "verifier", "--model", zoo.target, *FREE_PORTS)
        verifiers = [start(name, *own, code=SLOWED) for name in "ab"]
        ports = [each.ports() for each in verifiers]
        own = [word for each in ports for word in ("--verifier", each["--draft-port"])]
        own += ["--draft-model", zoo.draft, *SMALL_TREES]
        drafters = [start(name, "drafter", *own) for name in "cd"]
        doomed, survivor = (each["--http-port"] for each in ports)
        wait_until(lambda: gauge(doomed, "drafters") == gauge(survivor, "drafters") == 2)
        client = stack.enter_context(Client("ipv4:" + ",".join(each["--port"] for each in ports)))
        undisturbed = [client.generate_all(replace(each, plain=True)) for each in requests]

        brake.touch()
        answers = threads.map(client.generate_all, requests)
        for each in (doomed, survivor):
            wait_until(lambda each=each: gauge(each, "spec_decode_num_drafts_total") > 30)
        assert gauge(doomed, "num_requests_running") >= 4
        for each in (verifiers[0], drafters[0]):
            each.process.send_signal(signal.SIGKILL)
        samples = sum(each.samples for each in requests)
        wait_until(lambda: gauge(survivor, "num_requests_running") == samples)
        brake.unlink()
        pairs = [
            pair
            for both in zip(answers, undisturbed, strict=True)
            for pair in zip(*both, strict=True)
        ]

    for answer, expected in pairs:
        assert answer.usage.completion_tokens == len(answer.token_ids)
        assert answer.usage.drafted_steps > 20
        assert replace(answer, usage=expected.usage) == expected
    resumed = [
        each
        for each, _ in pairs
        if each.usage.steps + each.usage.accepted_tokens < len(each.token_ids)
    ]
    assert len(resumed) >= 4
