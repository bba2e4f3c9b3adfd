"""Metrics, against what the clients were told."""

import asyncio
import threading
from functools import partial

import pytest

from draftwire import AsyncClient, Request, RequestError, Usage
from draftwire.models.runner import ModelRunner
from tests.support.collector import collecting
from tests.support.lockstep import Lockstep, ScriptedDrafter, greedy, model_drafter
from tests.support.services import capture, eventually, running_drafter, running_verifier
from tests.support.telemetry import scrape
from verifier_svc.loop import EngineLoop

PROMPT = tuple(range(40))


async def test_the_counts_are_those_of_the_answers(zoo, monkeypatch):
    loops = capture(monkeypatch, EngineLoop)
    async with (
        running_verifier(zoo.target) as ports,
        running_drafter(zoo.draft, ports["--draft-port"]),
        AsyncClient(ports["--port"]) as client,
    ):
        steps, record = [], loops[0].on_step
        loops[0].on_step = lambda *step: steps.append(record(*step))
        answers = [await client.generate(greedy(PROMPT, 60, profile=True)) for _ in range(2)]
        usage = sum((each.usage for each in answers), Usage())
        await eventually(lambda: len(steps) == usage.steps)
        with pytest.raises(RequestError):
            await client.generate(Request([999]))
        total = await scrape(ports["--http-port"])

    assert min(usage.cached_tokens, usage.accepted_tokens) > 0
    expected = {
        "spec_decode_num_drafts": usage.drafted_steps,
        "spec_decode_num_draft_tokens": usage.draft_tokens,
        "spec_decode_num_accepted_tokens": usage.accepted_tokens,
        "undrafted_steps": usage.steps - usage.drafted_steps - 2,
        "generation_tokens": 120,
        "prefix_cache_queries": 80,
        "prefix_cache_hits": usage.cached_tokens,
        "requests": 3,
    }
    of_model = partial(total, model_name=zoo.target)
    assert {name: of_model(f"draftwire_{name}_total") for name in expected} == expected
    depths = zip(*(each.profile.accepted_by_depth for each in answers), strict=True)
    for position, counts in enumerate(depths):
        name = "draftwire_spec_decode_num_accepted_tokens_per_pos_total"
        assert total(name, position=str(position)) == sum(counts)
    assert total("draftwire_requests_total", code="INVALID_ARGUMENT") == 1
    assert total("gen_ai_server_request_duration_seconds_count", error_type="INVALID_ARGUMENT") == 1
    assert total("gen_ai_server_time_to_first_token_seconds_count") == 2
    assert total("gen_ai_server_time_per_output_token_seconds_count") == 2
    phases = {"prefill": 2, "wait": usage.steps - 2, "forward": usage.steps - 2}
    for phase, count in (phases | {"verify": usage.steps, "rollback": usage.steps}).items():
        assert total("draftwire_step_duration_seconds_count", phase=phase) == count
    assert total("draftwire_drafters") == 1
    assert total("draftwire_spec_decode_gain") == pytest.approx(loops[0].drafters.gain.ratio)
    assert total("draftwire_kv_pages", state="held") == 0
    assert total("draftwire_kv_pages", state="cached") == 6


async def test_the_levels_are_read_during_a_pass(zoo, monkeypatch):
    runners, entered, go = capture(monkeypatch, ModelRunner), threading.Event(), threading.Event()
    async with (
        running_verifier(zoo.target, max_batch=2) as ports,
        AsyncClient(ports["--port"]) as client,
    ):
        forward = runners[0].forward
        runners[0].forward = lambda spans: entered.set() or (go.wait(60) and forward(spans))
        answers = asyncio.create_task(client.generate_all(greedy((1, 2), 2, samples=5)))
        await eventually(entered.is_set)
        total = await scrape(ports["--http-port"])
        go.set()
        await answers
    assert total("draftwire_num_requests_running") == 2
    assert total("draftwire_num_requests_waiting") == 3
    assert total("draftwire_kv_pages", state="held") == 2
    assert total("draftwire_drafters") == 0


async def test_metrics_go_by_otlp_too(zoo, monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", collector.endpoint)
        async with running_verifier(zoo.target) as ports, AsyncClient(ports["--port"]) as client:
            await client.generate(greedy(PROMPT, 3))
    [scope] = collector.metrics.requests[-1].resource_metrics[0].scope_metrics
    units = {metric.name: metric.unit for metric in scope.metrics}
    assert units["gen_ai.server.time_to_first_token"] == "s"
    assert "draftwire.spec_decode_num_drafts" in units
    assert not collector.traces.requests


@pytest.mark.parametrize(
    ("case", "reasons"),
    [
        ("plain", {"plain"}),
        ("alone", {"no_drafter"}),
        ("lagging", {"catching_up"}),
        ("silent", {"no_guess"}),
        ("too long", {"no_room"}),
        ("planned", {"no_gain"}),
    ],
)
def test_a_step_without_a_tree_has_its_reason(zoo, monkeypatch, case, reasons):
    run, seen = Lockstep(zoo.target), []
    run.loop.on_step = lambda _, verdicts: seen.extend(each.undrafted for each in verdicts)
    monkeypatch.setattr("verifier_svc.speculation.planner.Planner.gain", lambda *_: 0)
    if case == "too long":
        run.attach(model_drafter(zoo.draft, max_context=16))
    elif case != "alone":
        attached = run.attach(ScriptedDrafter([]), planned=case == "planned")
        if case == "lagging":
            attached.settle = lambda: None
    run.run(greedy(PROMPT, 12, plain=case == "plain"))
    assert set(seen[3:-2]) == reasons


def test_a_lost_drafter_and_a_short_answer_are_not_put_down_to_the_planner(zoo):
    run, seen = Lockstep(zoo.target), []
    run.loop.on_step = lambda _, verdicts: seen.extend(each.undrafted for each in verdicts)
    lost = run.attach(ScriptedDrafter([]))
    run.submit(greedy(PROMPT, 4))
    run.step()
    assert run.loop.step() > 0
    lost.leave()
    run.attach(ScriptedDrafter([]), max_sequences=0)
    run.run()
    assert seen == [None, "no_drafter", "ending", "ending"]
