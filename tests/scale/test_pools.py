"""A drafter for several verifiers, and a verifier with several drafters."""

import asyncio
import socket
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import trustme

from drafter_svc.connections import verifiers
from drafter_svc.settings import Method
from draftwire import AsyncClient, Request, Sampling, Tls
from draftwire.errors import StartupError
from tests.support import drafts
from tests.support.lockstep import Lockstep, greedy, model_drafter, record_passes
from tests.support.models import stock_greedy
from tests.support.services import (
    capture,
    drafter_settings,
    eventually,
    running_drafter_with,
    running_verifier,
)
from verifier_svc.loop import EngineLoop
from verifier_svc.settings import Access

PROMPT = tuple(range(40))


def turn_together(*pairs):
    """The drafters hear from every verifier before they work."""
    busy = [each.loop.step() is not None for each in pairs]
    for step in ("listen", "settle", "answer"):
        for end in (end for each in pairs for end in each.attached):
            getattr(end, step)()
    return any(busy)


def test_one_batch_holds_the_sequences_of_two_targets_and_keeps_them_apart(zoo):
    targets, drafter = (zoo.target, zoo.model(noise=0.01)), model_drafter(zoo.draft)
    one, other = map(Lockstep, targets)
    other.share(one.attach(drafter), "other")
    passes = record_passes(drafter.model)
    answers = [each.submit(greedy(PROMPT, 40)) for each in (one, other)]  # both are sequence 0
    while turn_together(one, other):
        pass
    assert answers[0].tokens != answers[1].tokens
    for target, answer in zip(targets, answers, strict=True):
        assert answer.tokens == stock_greedy(target, PROMPT, 40)
        assert answer.usage.accepted_tokens > 10
    assert passes[0] == [len(PROMPT) - 1] * 2  # neither took the other's cached prefix
    assert sum(len(each) == 2 for each in passes) > len(passes) / 2
    assert not drafter.held_pages()


def test_a_verifier_counts_other_verifiers_sequences_in_a_drafters_load(zoo):
    one, other = Lockstep(zoo.target), Lockstep(zoo.target)
    crowded = other.share(one.attach(model_drafter(zoo.draft)), "other")
    idle = other.attach(model_drafter(zoo.draft))
    for pair, count in ((one, 3), (other, 5)):
        for index in range(count):
            pair.submit(greedy([index], 100))
        turn_together(one, other)
    assert (len(crowded.connection.states), len(idle.connection.states)) == (1, 4)
    idle.leave()
    other.attached.remove(idle)
    turn_together(one, other)
    assert len(crowded.connection.states) == 5


def test_verifiers_that_race_for_the_last_places_do_not_overfill_a_drafter(zoo):
    one, other = Lockstep(zoo.target), Lockstep(zoo.target)
    end = other.share(one.attach(model_drafter(zoo.draft), max_sequences=3), "other")
    answers = [each.submit(greedy(PROMPT, n)) for each, n in ((one, 9), (other, 60)) * 2]
    turn_together(one, other)
    assert (end.engine.open_sequences(), len(end.connection.states)) == (3, 1)
    while turn_together(one, other):
        pass
    for each in answers:
        assert each.tokens == stock_greedy(zoo.target, PROMPT, len(each.tokens))
        assert each.usage.drafted_steps  # the loser too, once a place was free


@pytest.fixture
def dns(monkeypatch):
    """What the name `fleet` stands for, with ports, so that all can be on loopback."""
    records = set()

    async def addresses_of(name):
        assert name == "fleet:1"
        if not records:
            raise socket.gaierror
        return set(records)

    monkeypatch.setattr(verifiers, "addresses_of", addresses_of)
    monkeypatch.setattr(verifiers, "RESOLVE_SECONDS", 0.05)
    return records


async def test_a_name_stands_for_its_ipv4_addresses_or_else_the_others(monkeypatch):
    assert await verifiers.addresses_of("[::1]:7") == {"[::1]:7"}

    async def getaddrinfo(*_):
        found = [(socket.AF_INET6, "::1"), *((socket.AF_INET, f"127.0.0.{n}") for n in (1, 2, 1))]
        return [(family, 0, 0, "", (host, 0)) for family, host in found]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    assert await verifiers.addresses_of("fleet:7") == {"127.0.0.1:7", "127.0.0.2:7"}


async def test_a_drafter_follows_a_name_and_checks_certificates_against_it(
    zoo, monkeypatch, dns, tmp_path, caplog
):
    caplog.set_level("INFO")
    authority, tls = trustme.CA(), Tls(cert=tmp_path / "pem", key=tmp_path / "pem")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("fleet").private_key_and_cert_chain_pem.write_to_path(tls.cert)
    settings = replace(drafter_settings(zoo.draft, "fleet:1"), verifier_tls=Tls(ca=tmp_path / "ca"))
    loops, access = capture(monkeypatch, EngineLoop), Access(draft_tls=tls)
    async with running_drafter_with(settings, until_ready=False), AsyncExitStack() as first:
        await eventually(lambda: "fleet:1 has no address yet" in caplog.text)
        old = await first.enter_async_context(running_verifier(zoo.target, access=access))
        dns.add(old["--draft-port"])
        await eventually(lambda: loops[0].drafters.connections)
        async with running_verifier(zoo.target, access=access) as new:
            dns.add(new["--draft-port"])
            dns.remove(old["--draft-port"])
            await eventually(lambda: loops[1].drafters.connections)
            for ports in (old, new):  # one that has left DNS may still be draining
                async with AsyncClient(ports["--port"]) as client:
                    assert (await client.generate(greedy(PROMPT, 100))).usage.drafted_steps
            await first.aclose()
            await eventually(lambda: f"forgot the verifier at {old['--draft-port']}" in caplog.text)


async def test_a_drafter_ends_only_if_every_verifier_refuses_it(zoo, caplog):
    async with (
        running_verifier(zoo.model(reverse=True)) as odd,
        running_verifier(zoo.target) as own,
    ):
        alone = drafter_settings(zoo.draft, odd["--draft-port"])
        both = replace(alone, verifiers=(odd["--draft-port"], own["--draft-port"]))
        async with running_drafter_with(both), AsyncClient(own["--port"]) as client:
            await eventually(lambda: "tokenizer differs" in caplog.text)
            assert (await client.generate(greedy(PROMPT, 100))).usage.drafted_steps
        with pytest.raises(StartupError, match="tokenizer differs"):
            await AsyncExitStack().enter_async_context(running_drafter_with(alone))


async def test_the_method_is_swapped_under_load_and_no_answer_changes(zoo, monkeypatch):
    (target, ways), loops = drafts.family(zoo), capture(monkeypatch, EngineLoop)
    requests = [Request(PROMPT, max_tokens=900, sampling=Sampling(seed=seed)) for seed in range(3)]
    hurry, drafted = threading.Event(), []

    def on_step(_, verdicts):
        drafted.append(sum(bool(each.draft) for each in verdicts))
        hurry.wait(0.1)

    async with running_verifier(target) as ports, AsyncClient(ports["--port"]) as client:
        loops[0].on_step, old = on_step, AsyncExitStack()
        answers = asyncio.gather(*map(client.generate, requests))
        for way in (ways["model"], ways["eagle3"], {"method": Method.SUFFIX}):
            settings = drafts.settings_for(target, **way, verifiers=(ports["--draft-port"],))
            new = AsyncExitStack()
            await new.enter_async_context(running_drafter_with(settings))
            await old.aclose()
            await eventually(lambda: len(loops[0].drafters.connections) == 1)
            old, drafted[:] = new, []
            await eventually(lambda: drafted.count(len(requests)) > 2)
        await old.aclose()
        hurry.set()
        plain = await asyncio.gather(*(client.generate(replace(e, plain=True)) for e in requests))
        assert [each.token_ids for each in await answers] == [each.token_ids for each in plain]
