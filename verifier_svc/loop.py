"""What the model thread repeats: send verdicts to the drafters, wait for trees, and step."""

import time
from collections.abc import Callable
from functools import partial

from verifier_svc.engine.engine import Engine
from verifier_svc.engine.sequence import Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.drafters import DrafterPool

LONGEST_HOLD = 0.05  # seconds for which a step's tokens may wait for the next pass to start


class EngineLoop:
    """Does no I/O, and belongs to the model thread."""

    def __init__(self, engine: Engine, settings: VerifierSettings) -> None:
        self.engine, self.drafters = engine, DrafterPool(engine, settings)
        self.on_step: Callable[[Step, list[Verdict]], object] = lambda *_: None

    def step(self) -> float | None:
        """Steps if it can. Returns how long to wait for events, as a ModelThread takes it."""
        scheduler, drafters = self.engine.scheduler, self.drafters
        scheduler.admit()
        load = drafters.with_groups(scheduler.load())
        drafters.send_events(load)
        if not scheduler.running:
            self.engine.stream()
            return None
        group = scheduler.next_group(load.groups)
        if stalled := drafters.stalled():  # the others go on without them
            group = [each for each in scheduler.running if each not in stalled] or group
        if wait := drafters.time_to_wait(set(group)):
            return self._while_holding(wait)
        reasons = drafters.undrafted(group)
        verdicts = self.engine.step(group)
        drafters.record(load, self.engine.last_step, verdicts)
        if reasons:
            verdicts = [each._replace(undrafted=reasons.get(each.sequence)) for each in verdicts]
        self._report(verdicts)
        return 0

    def _while_holding(self, wait: float) -> float:
        left = self.engine.last_step.end + LONGEST_HOLD - time.perf_counter()
        if self.engine.held and left > 0:
            return min(wait, left)
        self.engine.stream()
        return wait

    def _report(self, verdicts: list[Verdict]) -> None:
        """A span is needed for the next verdict's traceparent. The metrics can wait."""
        step = self.engine.last_step
        self.engine.when_free(partial(self.on_step, step, verdicts))
        for verdict in verdicts:
            if verdict.sequence.on_step:
                verdict.sequence.on_step(step, verdict)
