"""A tree that is late holds up only the sequences whose distribution needs it."""

import time
from dataclasses import replace

from draftwire import Request, Sampling
from tests.support.lockstep import Lockstep, greedy, model_drafter

PROMPT = (9, 8, 7)
SEEDED = Request(PROMPT, max_tokens=60, sampling=Sampling(seed=1))


def test_greedy_and_seeded_answers_go_on_and_are_drafted_again_once_it_wakes(zoo, monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    pair = Lockstep(zoo.target, patience=1, draft_timeout=10)
    requests = greedy(PROMPT, 60), SEEDED, replace(SEEDED, sampling=Sampling())
    expected = [each.tokens for each in pair.run(*requests[:2])]
    drafter = pair.attach(model_drafter(zoo.draft))
    answers = [*map(pair.submit, requests)]
    for _ in range(3):
        pair.step()

    def steps_while_frozen(seconds):
        before, now[0] = [len(each.steps) for each in answers], now[0] + seconds
        for _ in range(5):
            pair.loop.step()
        pair.engine.stream()
        return [len(each.steps) - count for each, count in zip(answers, before, strict=True)]

    steps_while_frozen(0)
    assert steps_while_frozen(0.9) == [0, 0, 0]
    assert steps_while_frozen(0.2) == [5, 5, 0]
    drafted = [each.usage.drafted_steps for each in answers]
    drafter.settle()
    pair.run()
    assert not drafter.dismissal
    assert [each.tokens for each in answers[:2]] == expected
    assert all(e.usage.drafted_steps > count + 5 for e, count in zip(answers, drafted, strict=True))
