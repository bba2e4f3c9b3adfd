"""Which drafter a sequence is worth opening on, and in which mode."""

from collections.abc import Callable, Mapping

from draftwire.protocol.speculation import Mode
from verifier_svc.engine.scheduler import Load
from verifier_svc.engine.sequence import Sequence
from verifier_svc.speculation.connection import DrafterConnection, DraftState
from verifier_svc.speculation.planner import Planner

LONG_ANSWER = 256  # the most tokens that an answer is expected still to have


class Placement:
    """Decides for one step. A model is preferred, and lookup goes on wherever no model pays."""

    def __init__(
        self,
        planners: Mapping[DrafterConnection, Mapping[Mode, Planner]],
        load: Load,
        overlaps: Callable[[DrafterConnection], bool],
    ) -> None:
        self._planners, self._load, self._overlaps = planners, load, overlaps
        self._gains: dict[Planner, float] = {}

    def best(self, sequence: Sequence) -> tuple[DrafterConnection, Mode] | None:
        for mode in Mode:
            if able := self._takers(sequence, mode):
                return min(able, key=lambda each: each.fullness), mode
        return None

    def is_unwanted(self, connection: DrafterConnection, state: DraftState) -> bool:
        """Whether an open sequence should be closed, to go on plainly or in another mode."""
        sequence, mode = state.sequence, state.mode
        if mode is Mode.LOOKUP and self._takers(sequence, Mode.MODEL):
            return True
        is_backing_off = self._planners[connection][mode].is_backing_off(self._load)
        return is_backing_off and not _is_predicted(sequence, mode)

    def _takers(self, sequence: Sequence, mode: Mode) -> list[DrafterConnection]:
        able = (each for each in self._planners if each.can_take(sequence, mode))
        return [each for each in able if self._pays(each, sequence, mode)]

    def _pays(self, connection: DrafterConnection, sequence: Sequence, mode: Mode) -> bool:
        """On shared hardware, the gain must also make up for the draft's prefill."""
        if connection.hello.fixed_budget or _is_predicted(sequence, mode):
            return True
        gain = self._gain(self._planners[connection][mode])
        if not gain or self._overlaps(connection):
            return gain > 0
        to_come = min(sequence.useful_nodes, LONG_ANSWER)
        return gain * to_come > connection.prefills[mode].seconds(sequence, to_come)

    def _gain(self, planner: Planner) -> float:
        if planner not in self._gains:
            self._gains[planner] = planner.gain(self._load) * planner.promise(self._load)
        return self._gains[planner]


def _is_predicted(sequence: Sequence, mode: Mode) -> bool:
    """Lookup's record on other requests says nothing about a prediction."""
    return mode is Mode.LOOKUP and sequence.prediction is not None
