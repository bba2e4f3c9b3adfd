"""How much faster answers are being decoded than they would be with no drafter."""

import logging
import math
from collections import deque

from verifier_svc.engine.sequence import Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.speculation.costs import Costs

log = logging.getLogger(__name__)

WINDOW = 30.0  # seconds of decoding, for which a step counts, and between two lines of the log


class Gain:
    """The time of plain steps is the planner's estimate. Steps that prefill are left out."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._plain = self._spent = self._unlogged = 0.0
        # The waits before plain steps. A drafter's prefill lengthens some.
        self._gaps = deque[float](maxlen=5)
        self._was_drafted = False  # since the last line
        self.ratio = 1.0  # any thread may read it

    def record(self, step: Step, verdicts: list[Verdict], sequences: int) -> None:
        """`sequences` run at once, though a step may take only half of them."""
        if step.prefill_rows or not verdicts or any(each.is_first for each in verdicts):
            return
        if is_drafted := any(each.awaited for each in verdicts):
            self._was_drafted = True
        else:
            self._gaps.append(step.start - step.idle_since)
        if not self._costs.knows_plain_decoding:
            return
        plain_step = step.end - step.start
        if is_drafted or step.sequences < sequences:
            plain_step = float(self._costs.seconds(sequences, sequences, step.context))
        tokens, spent = sum(len(each.tokens) for each in verdicts), step.end - step.idle_since
        kept = math.exp(-spent / WINDOW)
        self._plain = kept * self._plain + (plain_step + min(self._gaps, default=0)) * tokens / max(
            sequences, step.sequences
        )
        self._spent = kept * self._spent + spent
        self.ratio = self._plain / self._spent
        self._unlogged += spent
        if self._unlogged >= WINDOW and self._was_drafted:
            log.info("decoding at about %.2f times the speed of plain decoding", self.ratio)
            self._unlogged, self._was_drafted = 0, False
