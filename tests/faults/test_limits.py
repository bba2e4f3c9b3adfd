"""A request at a limit is served, and one past it is refused by the limit's name."""

import asyncio
import cProfile
import json
import pstats
import threading
from contextlib import aclosing

import aiohttp
import grpc
import pytest

from draftwire import AsyncClient, Guide, Message, Request, RequestError
from draftwire.models.runner import ModelRunner
from draftwire.sampling.grammar import compiler
from tests.support.lockstep import Lockstep, greedy, model_drafter
from tests.support.models import byte_tokenizer
from tests.support.services import capture, eventually, running_verifier
from verifier_svc.api import prompts
from verifier_svc.api.admission import Admission

Code = grpc.StatusCode


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def guided(**guide):
    return {"guide": guide, "stop_token_ids": [0]}


# For each option, its value here and the fields of an HTTP body of a given size.
CASES = {
    "max_prompt_tokens": (100, lambda n: {"prompt": "a" * n}),
    "max_messages": (3, lambda n: {"messages": [{"role": "user", "content": "a"}] * n}),
    "max_samples": (130, lambda n: {"n": n}),
    "max_logprobs": (300, lambda n: {"logprobs": n}),
    "max_stops": (70, lambda n: {"stop": ["ab"] * n}),
    "max_stop_length": (2000, lambda n: {"stop": "a" * n}),
    "max_listed_tokens": (5, lambda n: {"stop_token_ids": [0] * n}),
    "max_guide_length": (90, lambda n: guided(regex="a" * n)),
    "max_schema_depth": (4, lambda n: guided(json_schema=nested(n))),
}


async def post(ports, **fields):
    path, more = ("chat/", {}) if "messages" in fields else ("", {"prompt": "a"})
    url, body = f"http://{ports['--http-port']}/v1/{path}completions", {"max_tokens": 1} | more
    async with aiohttp.request("POST", url, json=body | fields) as response:
        return response.status, await response.text()


def as_request(prompt="a", messages=None, n=1, guide=None, **fields):
    prompt = [Message(**each) for each in messages] if messages else prompt
    return Request(prompt, max_tokens=1, samples=n, guide=guide and Guide(**guide), **fields)


async def test_each_limit_holds_at_its_setting_on_both_fronts(zoo):
    limits = {name: limit for name, (limit, _) in CASES.items()}
    async with (
        running_verifier(zoo.target, **limits) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        for name, (limit, fields) in CASES.items():
            option = f"--{name.replace('_', '-')}"
            assert await client.generate_all(as_request(**fields(limit)))
            assert (await post(ports, **fields(limit)))[0] == 200
            with pytest.raises(RequestError, match=option) as failure:
                await client.generate_all(as_request(**fields(limit + 1)))
            status, text = await post(ports, **fields(limit + 1))
            assert (failure.value.code, status, option in text) == (
                Code.INVALID_ARGUMENT,
                400,
                True,
            )


async def test_what_has_no_option_is_bounded_too(zoo):
    parts = [{"role": "user", "content": [{"type": "text", "text": ""}] * 4097}]
    async with running_verifier(zoo.target) as ports:
        for cause, fields in [
            ("cache_salt must have at most 1024", {"cache_salt": "a" * 1025}),
            ("--max-listed-tokens", {"logit_bias": dict.fromkeys(range(1025), 1)}),
            ("--max-schema-depth", guided(json_schema="[" * 100_000)),
            ("--max-messages", {"messages": parts}),
            ("--max-messages", {"messages": [0] * 4097}),
            ("over 256 fields", {f"x{n}": 1 for n in range(257)}),
        ]:
            status, text = await post(ports, **fields)
            assert (status, cause in text) == (400, True), text


async def test_a_message_past_the_size_limit_is_refused(zoo):
    async with (
        running_verifier(zoo.target, max_request_bytes=1000) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        assert await client.generate(greedy("a" * 900, 1))
        with pytest.raises(RequestError, match=r"larger than max.*1000") as failure:
            await client.generate(greedy("a" * 1001, 1))
        status, text = await post(ports, prompt="a" * 1001)
    assert failure.value.code == Code.RESOURCE_EXHAUSTED
    assert (status, "1000 bytes (--max-request-bytes)" in text) == (413, True)


async def test_a_full_queue_refuses_at_once_and_has_room_again_later(zoo, monkeypatch):
    runners, admissions = capture(monkeypatch, ModelRunner), capture(monkeypatch, Admission)
    go = threading.Event()
    async with (
        running_verifier(zoo.target, max_batch=2, max_queue=1) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        forward = runners[0].forward
        runners[0].forward = lambda spans: go.wait(60) and forward(spans)
        taken = asyncio.gather(*(client.generate_all(greedy("a", 3, samples=n)) for n in (2, 1)))
        await eventually(lambda: not admissions[0]._free)
        with pytest.raises(RequestError, match=r"--max-queue \(1\)") as failure:
            await client.generate(greedy("a", 3))
        assert (failure.value.code, (await post(ports))[0]) == (Code.RESOURCE_EXHAUSTED, 429)
        go.set()
        await taken
        assert (await post(ports, n=3))[0] == 200
        assert (await post(ports, n=4))[0] == 400  # no retry could help


async def test_a_guide_keeps_a_place_while_it_compiles_for_a_cancelled_request(zoo, monkeypatch):
    source, go, admissions = compiler._source, threading.Event(), capture(monkeypatch, Admission)
    monkeypatch.setattr(compiler, "_source", lambda guide: go.wait(60) and source(guide))
    async with (
        running_verifier(zoo.target, max_batch=1, max_queue=0) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        with pytest.raises(RequestError, match="Deadline"):
            await client.generate(as_request(**guided(regex="a")), timeout=1)
        await eventually(lambda: not admissions[0]._inboxes)
        assert (await post(ports))[0] == 429
        go.set()
        await eventually(lambda: admissions[0]._free)
        assert (await post(ports))[0] == 200


async def test_a_huge_prompt_is_refused_from_its_start_while_others_stream(zoo, monkeypatch):
    encode, lengths, go = type(byte_tokenizer()).encode, [], threading.Event()

    def held(self, text, **options):
        lengths.append(len(text))
        assert go.wait(60)
        return encode(self, text, **options)

    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        monkeypatch.setattr(type(byte_tokenizer()), "encode", held)
        huge = asyncio.create_task(post(ports, prompt="word " * 800_000))
        await eventually(lambda: lengths)
        async with aclosing(client.stream(greedy([1], 50))) as stream:
            assert len([chunk async for chunk in stream]) == 50
        go.set()
        status, text = await huge
    assert status == 400
    assert "context of 2048" in json.loads(text)["error"]["message"]
    assert sum(lengths) < 20 * 2048


def test_a_long_text_of_few_tokens_is_taken_whole():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["x" * 500])
    tokens = prompts.encode_prompt("x" * 20_000, tokenizer, vocab_size=300, max_context=41)
    assert tokens == tokenizer.encode("x" * 20_000)
    assert len(tokens) == 40


@pytest.mark.parametrize(("count", "length"), [(80, 100), (8, 1000)], ids=["requests", "prompt"])
def test_ten_times_the_job_takes_about_ten_times_the_calls(zoo, count, length):
    def calls(count, length):
        pair = Lockstep(zoo.target, max_batch=4)
        pair.attach(model_drafter(zoo.draft, max_batch=4))
        requests = [greedy([7] * length, 6, cache_salt=str(n)) for n in range(count)]
        with cProfile.Profile() as profile:
            pair.run(*requests)
        return pstats.Stats(profile).total_calls

    assert calls(count, length) < 11 * calls(8, 100)
