"""Runs the examples in the README and the API reference, as they are written."""

import asyncio
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from draftwire import AsyncClient, Request, Sampling
from tests.support.lockstep import simulate_a_large_target
from tests.support.models import END
from tests.support.services import capture, eventually, running_drafter, running_verifier
from verifier_svc.loop import EngineLoop

ROOT = Path(__file__).parents[2]


@pytest.fixture
async def examples(zoo, monkeypatch):
    """Gives a page's blocks in one language, aimed at this test's verifier."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with (
        running_verifier(zoo.model(eos_token_id=END), max_context=1000) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
    ):
        ours = {"127.0.0.1:50051": ports["--port"], "127.0.0.1:8000": ports["--http-port"]}

        def of(page, language):
            text = re.sub(r"127\.0\.0\.1:\d+", lambda at: ours[at[0]], (ROOT / page).read_text())
            return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)

        yield of


async def test_the_python_examples_run(examples, capsys):
    blocks = examples("docs/api.md", "python") + examples("README.md", "python")
    blocks += examples("docs/tools.md", "python")
    shown = [r"(\{'name': .*){3}", r"max_context=1000.*\[b", r"total_tokens=\d+"]
    shown += [
        r"^\d+ [1-9]\d*$",
        ".",
        r"get_weather \{'city': '(Oslo|Lima)'\}",
        "tool_calls .*get_time",
    ]
    for block, expected in zip(blocks, shown, strict=True):
        capsys.readouterr()
        await asyncio.to_thread(exec, block, {})
        assert re.search(expected, capsys.readouterr().out, re.DOTALL)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
async def test_the_grpcurl_examples_run(examples):
    [block] = examples("docs/api.md", "sh")
    output = await asyncio.to_thread(subprocess.check_output, ["sh", "-ec", block], text=True)
    assert '"max_context": 1000' in output
    assert "".join(re.findall('"text": "(.*)"', output)) in ("Yes", "No")
    assert "FINISH_REASON_STOP" in output


async def test_a_drafter_of_ones_own_takes_about_20_lines(zoo, monkeypatch):
    simulate_a_large_target(monkeypatch)
    [program] = re.findall("```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    assert len(program.replace("\n\n", "\n").splitlines()) <= 25
    loops, bias = capture(monkeypatch, EngineLoop), dict.fromkeys((1, 2), 100)
    requests = [
        Request((1, 2), max_tokens=90, sampling=Sampling(seed=e, logit_bias=bias)) for e in range(3)
    ]
    async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
        plain = [await client.generate(each) for each in requests]
        program = program.replace("127.0.0.1:50052", ports["--draft-port"])
        drafter = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
        try:
            await eventually(lambda: loops[0].drafters.connections)
            drafted = await asyncio.gather(*map(client.generate, requests))
            assert loops[0].drafters.connections
        finally:
            drafter.kill()
            await drafter.wait()
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert sum(each.usage.accepted_tokens for each in drafted) > 10
