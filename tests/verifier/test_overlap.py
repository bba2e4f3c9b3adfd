"""Trees drafted ahead, alternating batches, and the planner's hold on a real drafter."""

import math

import pytest

from drafter_svc.settings import TreeLimits
from draftwire import Request, Sampling
from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import Draft, Mode, Ready
from draftwire.protocol.wire.speculation import decode_drafter_events, encode_drafter_events
from draftwire.sampling.tree import Tree
from draftwire.serving.hardware import are_apart
from tests.support.lockstep import (
    Lockstep,
    ScriptedDrafter,
    fixed,
    greedy,
    model_drafter,
    record_passes,
    simulate_a_large_target,
)
from tests.support.models import stock_greedy
from verifier_svc.engine.scheduler import Load
from verifier_svc.speculation import drafters, prefills
from verifier_svc.speculation.connection import Stage

PROMPT = (2, 7, 1, 8)
SEEDED = Request(PROMPT, max_tokens=60, sampling=Sampling(temperature=0.05, seed=1), profile=True)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_draft_that_foresees_every_verdict_is_waited_for_only_once(zoo, overlap):
    pair, waits = Lockstep(zoo.target, overlap=overlap), 0
    [expected] = pair.run(SEEDED)
    drafter = pair.attach(model_drafter(zoo.target, fixed(3, 1)), max_nodes=3)
    result = pair.submit(SEEDED)
    while (wait := pair.loop.step()) is not None:
        waits += wait > 0
        drafter.settle()
    assert result.tokens == expected.tokens
    drafted, profile = result.usage.drafted_steps, result.steps[-1].profile
    assert (waits, profile.early_steps) == ((1, drafted - 1) if overlap else (drafted, 0))
    assert sum(profile.accepted_by_depth) == result.usage.accepted_tokens > 2 * drafted


def awaiting_a_verdict(zoo):
    pair = Lockstep(zoo.target, overlap=True)
    drafter = pair.attach(ScriptedDrafter([0] * 99))
    result = pair.submit(greedy(PROMPT, 20))
    pair.step()
    pair.step()
    return pair, drafter, result


@pytest.mark.parametrize(
    ("trees", "reason"),
    [
        ([Tree((0,), (1,), (0.5,))], "does not precede"),
        ([Tree()] * (drafters.EARLY_TREES + 1), "early trees allowed"),
    ],
    ids=["malformed", "too-many"],
)
def test_early_trees_are_checked_like_any_other(zoo, trees, reason):
    pair, drafter, result = awaiting_a_verdict(zoo)
    early = [Draft(0, 2, tree, (token,)) for token, tree in enumerate(trees)]
    pair.loop.drafters.receive(drafter.connection, early)
    pair.run()
    drafter.listen()
    assert reason in drafter.dismissal.reason
    assert result.tokens == stock_greedy(zoo.target, PROMPT, 20)


@pytest.mark.parametrize("offset", [0, 1], ids=["foreseen", "other"])
def test_an_early_tree_that_crosses_its_verdict_counts_only_if_it_foresaw_it(zoo, offset):
    pair, drafter, result = awaiting_a_verdict(zoo)
    assert pair.loop.step() == 0
    assert pair.loop.step() > 0
    *path, last = result.steps[-1].tokens
    pair.loop.drafters.receive(drafter.connection, [Draft(0, 2, Tree(), (*path, last + offset))])
    assert (pair.loop.step() > 0) == bool(offset)


def test_one_half_of_a_batch_runs_while_the_other_halfs_trees_are_due(zoo):
    pair = Lockstep(zoo.target, overlap=True)
    drafter, passes = pair.attach(model_drafter(zoo.draft)), record_passes(pair.target)
    results, overlapped = [pair.submit(greedy(PROMPT[:n], 30)) for n in (1, 2, 3, 4)], 0
    while (wait := pair.loop.step()) is not None:
        overlapped += not wait and any(
            e.stage is Stage.DUE for e in drafter.connection.states.values()
        )
        drafter.settle()
    assert overlapped > 10
    assert max(map(len, passes[1:])) == 2
    for length, result in enumerate(results, 1):
        assert result.tokens == stock_greedy(zoo.target, PROMPT[:length], 30)


@pytest.mark.parametrize(
    ("one", "other", "apart"),
    [(("a/0",), ("a/1",), True), (("a/0", "a/1"), ("a/1",), False), ((), ("a/1",), False)],
)
def test_services_are_apart_only_if_both_say_where_they_run(one, other, apart):
    assert are_apart(one, other) == are_apart(other, one) == apart


@pytest.mark.parametrize("useful", [True, False])
def test_a_useless_draft_model_stops_running_and_a_useful_one_does_not(zoo, monkeypatch, useful):
    simulate_a_large_target(monkeypatch, row=0.1)
    pair, script = Lockstep(zoo.target), stock_greedy(zoo.target, PROMPT, 200)
    method = ScriptedDrafter(PROMPT + script if useful else [258] * 999)
    drafter = pair.attach(method, planned=True)
    result, idle = pair.submit(greedy(PROMPT, 200)), 0
    while pair.step():
        idle += not drafter.session.sequences
    assert result.tokens == script
    if useful:
        assert (drafter.connection.opened, idle < 2, result.usage.steps < 40) == (1, True, True)
    else:
        assert (drafter.connection.opened > 1, idle > 170) == (True, True)


@pytest.mark.parametrize(("share", "opened"), [(0.5, 2), (1.5, 1)])
def test_a_draft_that_reads_a_token_slower_than_it_gains_one_is_not_asked(
    zoo, monkeypatch, share, opened
):
    simulate_a_large_target(monkeypatch)
    monkeypatch.setattr(prefills, "FADING", 1)
    pair = Lockstep(zoo.target)
    connection = pair.attach(model_drafter(zoo.target), planned=True).connection
    pair.run(greedy(PROMPT, 30))
    gain = pair.loop.drafters.connections[connection][Mode.MODEL].gain(Load(1, 1, 100))
    connection.prefills[Mode.MODEL].seconds_per_token = share * gain
    pair.run(greedy(PROMPT, 200))
    assert connection.opened == opened


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_a_time_that_cannot_be_is_a_protocol_error(seconds):
    for event in Ready(0, seconds), Draft(0, 1, Tree(), seconds=seconds):
        with pytest.raises(ProtocolError, match="seconds must be"):
            decode_drafter_events(encode_drafter_events([event]))


def test_the_users_limits_cap_the_planner(zoo, monkeypatch):
    simulate_a_large_target(monkeypatch, row=0)
    pair = Lockstep(zoo.target)
    pair.attach(model_drafter(zoo.target, TreeLimits(2, 4, 5, 0)), max_nodes=5, planned=True)
    passes = record_passes(pair.target)
    [result] = pair.run(greedy(PROMPT, 60))
    assert max(map(max, passes)) == 6
    assert max(step.accepted for step in result.steps) == 2
