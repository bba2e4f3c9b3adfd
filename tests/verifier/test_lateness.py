"""A tree that is late holds up only the sequences whose distribution needs it."""

import time
from dataclasses import replace

from draftwire import Request, Sampling
from tests.support.lockstep import Lockstep, greedy, model_drafter

PROMPT = (9, 8, 7)
SEEDED = Request(PROMPT, max_tokens=60, sampling=Sampling(seed=1))


def skewed_clock(monkeypatch):
    """A list with the seconds by which the clock is ahead."""
    ahead, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + ahead[0])
    return ahead


def test_greedy_and_seeded_answers_go_on_and_are_drafted_again_once_it_wakes(zoo, monkeypatch):
    ahead = skewed_clock(monkeypatch)
    pair = Lockstep(zoo.target, patience=100, draft_timeout=1000)
    requests = greedy(PROMPT, 60), SEEDED, replace(SEEDED, sampling=Sampling())
    expected = [each.tokens for each in pair.run(*requests[:2])]
    drafter = pair.attach(model_drafter(zoo.draft))
    answers = [*map(pair.submit, requests)]
    for _ in range(3):
        pair.step()

    def steps_while_frozen(seconds):
        before, ahead[0] = [len(each.steps) for each in answers], ahead[0] + seconds
        for _ in range(5):
            pair.loop.step()
        pair.engine.stream()
        return [len(each.steps) - count for each, count in zip(answers, before, strict=True)]

    steps_while_frozen(0)
    assert steps_while_frozen(50) == [0, 0, 0]
    assert steps_while_frozen(60) == [5, 5, 0]
    drafted = [each.usage.drafted_steps for each in answers]
    drafter.settle()
    pair.run()
    assert not drafter.dismissal
    assert [each.tokens for each in answers[:2]] == expected
    assert all(e.usage.drafted_steps > count + 5 for e, count in zip(answers, drafted, strict=True))


def test_a_drafter_that_wakes_to_no_budget_owes_no_tree_and_is_kept(zoo, monkeypatch):
    ahead = skewed_clock(monkeypatch)
    pair = Lockstep(zoo.target, patience=100, draft_timeout=1000)
    drafter = pair.attach(model_drafter(zoo.draft))
    pair.submit(greedy(PROMPT, 60))
    for _ in range(3):
        pair.step()
    pair.loop.step()
    ahead[0] += 200
    pair.loop.step()
    assert drafter.connection.is_late
    monkeypatch.setattr(drafter.connection, "_offer", lambda *_: (0, None))  # as in a back-off
    pair.loop.step()
    for _ in range(20):
        ahead[0] += 100
        pair.step()
    assert drafter.connection in pair.loop.drafters.connections
