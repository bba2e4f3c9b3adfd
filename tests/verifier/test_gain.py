"""The running gain, on a made-up clock: a pass takes a second, and a tenth more for each node."""

import logging

import pytest

from verifier_svc.engine.sequence import Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.gain import Gain


class Run:
    def __init__(self):
        self._costs, self._now = Costs(), 0.0
        self.gain = Gain(self._costs)

    def steps(self, count, *, nodes=0, accepted=0, wait=0.01, sequences=1, prefill=0):
        for _ in range(count):
            rows, start = sequences * (1 + nodes) + prefill, self._now + wait
            step = Step(
                sequences, rows, prefill, 100, self._now, start, end=start + 0.9 + rows / 10
            )
            verdict = Verdict(
                None, None, (0,) * accepted, (0,) * (1 + accepted), False, bool(nodes)
            )
            self._costs.record(rows, sequences, 100, step.end - start)
            self.gain.record(step, [verdict] * sequences, sequences)
            self._now = step.end
        return self.gain.ratio


def test_it_follows_what_drafting_brings_and_costs_and_is_logged(caplog):
    caplog.set_level(logging.INFO)
    run = Run()
    assert run.steps(60) == pytest.approx(1, abs=0.01)
    assert not caplog.records
    assert run.steps(100, nodes=4, accepted=2, wait=0.6) == pytest.approx(3.03 / 2, abs=0.02)
    assert "decoding at about 1.5" in caplog.records[-1].message
    assert run.steps(100, nodes=4, wait=0.6) == pytest.approx(1.01 / 2, abs=0.02)


def test_a_batch_is_compared_with_a_plain_batch_and_prefills_do_not_count():
    run = Run()
    run.steps(20, sequences=8)
    gain = run.steps(100, nodes=1, accepted=1, wait=0.5, sequences=8)
    assert gain == pytest.approx(2 * 1.71 / 3, abs=0.03)
    assert run.steps(5, sequences=8, prefill=90) == gain


def test_a_few_plain_steps_tell_the_hosts_time_between_two():
    run = Run()
    assert run.steps(3, wait=0.3) == pytest.approx(1)
    run.steps(1, wait=9)
    assert run.steps(150, nodes=4, accepted=2, wait=0.6) == pytest.approx(3 * 1.3 / 2, abs=0.03)
