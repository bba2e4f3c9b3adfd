"""A drafter may come, go, lag or misbehave, and costs only speed."""

import time

import grpc
import pytest

from drafter_svc.tree.sequence import Phase
from draftwire.cache.pool import PagePool
from draftwire.protocol.speculation import Draft, Ready
from draftwire.sampling.tree import Tree
from tests.support.lockstep import Lockstep, greedy, model_drafter
from tests.support.models import stock_greedy

PROMPT = (2, 7, 1, 8)


def start(zoo, **options):
    """Runs until a tree is due and has been drafted, but not delivered."""
    pair = Lockstep(zoo.target, **options)
    drafter = pair.attach(model_drafter(zoo.target))
    result = pair.submit(greedy(PROMPT, 40))
    pair.step()
    assert pair.loop.step() > 0
    drafter.listen()
    assert drafter.engine.work()
    return pair, drafter, result


def assert_finishes(pair, result, zoo):
    pair.run()
    assert result.tokens == stock_greedy(zoo.target, PROMPT, 40)


def test_a_sequence_decodes_plainly_until_its_drafter_is_ready(zoo):
    pair = Lockstep(zoo.target)
    drafter = pair.attach(model_drafter(zoo.draft))
    result = pair.submit(greedy(PROMPT, 40))
    assert [pair.loop.step() for _ in range(10)] == [0] * 10
    assert (len(result.tokens), result.usage.drafted_steps) == (10, 0)
    drafter.settle()
    assert_finishes(pair, result, zoo)
    assert result.usage.accepted_tokens > 0


def test_no_step_runs_while_a_tree_is_due(zoo):
    pair, drafter, result = start(zoo)
    drafter.outbox.insert(0, [Draft(0, step=0, tree=Tree())])  # answers an older verdict
    pair.loop.drafters.receive(drafter.connection, drafter.outbox.pop(0))
    assert pair.loop.step() > 0
    assert len(result.steps) == 1


def test_a_silent_drafter_is_dropped_after_one_timeout(zoo, monkeypatch):
    pair, drafter, result = start(zoo, draft_timeout=100)
    later = time.monotonic() + 101
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert_finishes(pair, result, zoo)
    drafter.listen()
    assert drafter.dismissal.code == grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Draft(0, 1, Tree((0,), (1,), (0.5,))), "does not precede"),
        (Draft(0, 1, Tree((-1,) * 10, tuple(range(10)), (0.5,) * 10)), "budget of 9"),
        (Ready(1), "never opened"),
    ],
    ids=["cycle", "over-budget", "unknown-sequence"],
)
def test_a_drafter_that_breaks_the_rules_is_dropped_with_the_reason(zoo, event, reason):
    pair, drafter, result = start(zoo)
    pair.loop.drafters.receive(drafter.connection, [event])
    assert_finishes(pair, result, zoo)
    drafter.listen()
    assert reason in drafter.dismissal.reason


def test_a_new_drafter_is_not_told_a_path_through_its_predecessors_tree(zoo):
    pair, drafter, result = start(zoo)
    drafter.answer()
    drafter.leave()
    pair.attach(model_drafter(zoo.target))
    assert_finishes(pair, result, zoo)
    assert all(step.accepted for step in result.steps[1:-1])


def test_a_sequence_that_outgrows_the_drafts_context_goes_on_without_it(zoo):
    pair = Lockstep(zoo.target)
    drafter = pair.attach(model_drafter(zoo.target, max_context=20))
    result = pair.submit(greedy(PROMPT, 40))
    assert_finishes(pair, result, zoo)
    assert 0 < result.usage.accepted_tokens <= 20 - len(PROMPT)
    assert drafter.connection.opened == 1


def test_a_drafter_without_pages_declines_and_is_not_asked_again(zoo):
    pair, method = Lockstep(zoo.target), model_drafter(zoo.target)
    method.model.pool = PagePool(2)
    drafter = pair.attach(method)
    result = pair.submit(greedy(PROMPT, 40))
    assert_finishes(pair, result, zoo)
    assert result.usage.accepted_tokens > 0
    assert drafter.connection.opened == 1
    assert method.model.pool.available == 2


def test_sequences_are_spread_within_capacity_and_opened_only_if_they_can_use_a_tree(zoo):
    pair = Lockstep(zoo.target)
    drafters = [pair.attach(model_drafter(zoo.draft), max_sequences=n) for n in (1, 5, 5)]
    pair.run(greedy(PROMPT, 2), greedy(PROMPT, 9, plain=True), *[greedy(PROMPT, 9)] * 5)
    assert [drafter.connection.opened for drafter in drafters] == [1, 2, 2]


def test_after_a_timeout_nothing_waits_for_a_drafter_until_it_has_been_quick(zoo, monkeypatch):
    def pass_the_timeout():
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + 101)
        assert pair.loop.step() == 0
        assert not pair.loop.drafters.connections

    pair, _, result = start(zoo, draft_timeout=100)
    pass_the_timeout()
    slow = pair.attach(model_drafter(zoo.target))
    pair.step()
    assert [pair.loop.step() for _ in range(5)] == [0] * 5
    slow.listen()
    assert slow.session.sequences[0].phase is Phase.DUE
    pass_the_timeout()

    pair.attach(model_drafter(zoo.target))
    assert_finishes(pair, result, zoo)
    assert result.usage.accepted_tokens > 15
