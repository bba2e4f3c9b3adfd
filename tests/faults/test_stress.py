"""One client or one replica cannot hurt the others, or flood a log."""

import asyncio
import json
import logging
import tracemalloc
from contextlib import aclosing

import aiohttp
import grpc
import pytest

from draftwire import AsyncClient, Request, RequestError
from draftwire.errors import LONGEST_MESSAGE
from draftwire.serving.secret import Secret
from tests.support.lockstep import greedy
from tests.support.processes import FREE_PORTS, Proxy, Service
from tests.support.services import running_verifier
from verifier_svc.settings import Access

PROMPT = (9, 8, 7)


def post(address, path="/v1/completions", headers=None, **fields):
    body = {"prompt": "a"} | fields
    return aiohttp.request("POST", f"http://{address}{path}", json=body, headers=headers)


async def test_an_unstreamed_reply_takes_little_more_memory_than_its_body_and_has_a_limit(zoo):
    large = {"n": 8, "max_tokens": 300, "logprobs": True, "top_logprobs": 20, "prompt": None}
    large |= {"messages": [{"role": "user", "content": "a"}], "path": "/v1/chat/completions"}
    async with running_verifier(zoo.target, max_response_bytes=5_000_000) as ports:
        async with post(ports["--http-port"], **large | {"n": 16}) as response:
            assert response.status == 400
            assert "--max-response-bytes" in await response.text()
        tracemalloc.start()
        try:
            async with post(ports["--http-port"], **large) as response:
                _, peak = tracemalloc.get_traced_memory()
                body = await response.read()
        finally:
            tracemalloc.stop()
    assert [len(e["logprobs"]["content"]) for e in json.loads(body)["choices"]] == [300] * 8
    assert peak < 2.5 * len(body)


@pytest.mark.parametrize(
    ("port", "sent"),
    [
        ("--http-port", b""),
        ("--http-port", b"POST /v1/completions HTTP/1.1\r\nHost:"),
        ("--http-port", b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"),
        ("--http-port", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"),
        ("--port", b""),
        ("--port", b"PRI * HTTP/2.0\r\n"),
        ("--draft-port", b""),
    ],
    ids=["http", "half-a-head", "half-a-body", "kept-alive", "grpc", "half-a-preface", "drafts"],
)
async def test_an_idle_or_half_sent_connection_is_closed(zoo, port, sent):
    async with running_verifier(zoo.target, idle_timeout=1) as ports:
        reader, writer = await asyncio.open_connection(*ports[port].split(":"))
        writer.write(sent)
        async with asyncio.timeout(60):
            reply = await (reader.readline() if sent.endswith(b"{") else reader.read())
        writer.close()
    assert (b"408 Request Timeout" in reply) == sent.endswith(b"{")


async def test_a_stream_does_not_go_on_at_a_replica_of_another_model(zoo):
    async with (
        running_verifier(zoo.target, served_model_name="same") as first,
        running_verifier(zoo.draft, served_model_name="same") as second,
    ):
        with Proxy(first["--port"]) as proxy:
            async with (
                AsyncClient(proxy.address) as client,
                aclosing(client.stream(greedy(PROMPT, 2000))) as chunks,
            ):
                await anext(chunks)
                proxy.target = second["--port"]
                proxy.cut()
                with pytest.raises(RequestError, match="serves another model") as failure:
                    _ = [each async for each in chunks]
    assert failure.value.code == grpc.StatusCode.FAILED_PRECONDITION


async def test_a_refusal_is_logged_with_its_route_and_reason_but_none_of_its_text(zoo, caplog):
    caplog.set_level(logging.INFO)
    access, key = Access(api_key=Secret("the API key", "k")), {"Authorization": "Bearer k"}
    async with (
        running_verifier(zoo.target, access=access) as ports,
        AsyncClient(ports["--port"], api_key="k") as client,
        AsyncClient(ports["--port"]) as stranger,
    ):
        for fields in (
            {"model": "swordfish" * 300_000, "headers": key},
            {"path": "/v1/nothing", "headers": key},
            {"temperature": -1, "headers": key},
            {},
        ):
            async with post(ports["--http-port"], **fields) as response:
                assert len(await response.text()) < LONGEST_MESSAGE
        for call in (
            client.generate(Request("a" * 3000)),
            client.detokenize([999]),
            stranger.model_info(),
        ):
            with pytest.raises(RequestError):
                await call
    logged = [each.fields for each in caplog.records if "route" in getattr(each, "fields", ())]
    expected = [
        ("POST /v1/completions", "is not served here"),
        ("POST /v1/nothing", "Not Found"),
        ("POST /v1/completions", "temperature must be"),
        ("POST /v1/completions", "API key"),
        ("/draftwire.v1.GenerationService/Generate", "the prompt is too long"),
        ("/draftwire.v1.GenerationService/Detokenize", "999"),
        ("/draftwire.v1.GenerationService/GetModelInfo", "API key"),
    ]
    for route, reason in expected:
        assert any(each["route"] == route and reason in each["reason"] for each in logged), reason
    assert len(logged) == len(expected)
    assert "swordfish" not in str(logged)


async def test_malformed_trace_headers_stay_out_of_the_log(zoo, tmp_path):
    with Service(tmp_path / "log", "verifier", "--model", zoo.target, *FREE_PORTS) as service:
        headers = dict.fromkeys(("baggage", "tracestate"), "swordfish;;,")
        headers["traceparent"] = f"00-{'ab' * 16}-{'cd' * 8}-01"
        async with post(service.ports()["--http-port"], headers=headers) as response:
            assert response.status == 200
        service.logged("request ended")
    assert "swordfish" not in service.log.read_text()
