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
        """Whether an open sequence should be closed, to go on plainly or in another mode.

        Lookup stays open while it backs off, to remember the answer and to look out for a match.
        """
        if state.mode is Mode.LOOKUP:
            return bool(self._takers(state.sequence, Mode.MODEL, holder=connection))
        return self._planners[connection][Mode.MODEL].is_backing_off(self._load)

    def _takers(
        self, sequence: Sequence, mode: Mode, holder: DrafterConnection | None = None
    ) -> list[DrafterConnection]:
        able = (e for e in self._planners if e.can_take(sequence, mode, has_place=e is holder))
        return [each for each in able if self._pays(each, sequence, mode)]

    def _pays(self, connection: DrafterConnection, sequence: Sequence, mode: Mode) -> bool:
        """On shared hardware, the gain must also make up for the draft's prefill."""
        planner = self._planners[connection][mode]
        if connection.hello.fixed_budget or (mode is Mode.LOOKUP and sequence.prediction):
            return True
        if mode is Mode.MODEL and planner.is_backing_off(self._load):
            return False
        gain = self._gain(planner)
        if not gain or self._overlaps(connection):
            return gain > 0
        to_come = min(sequence.useful_nodes, LONG_ANSWER)
        return gain * to_come > connection.prefills[mode].seconds(sequence, to_come)

    def _gain(self, planner: Planner) -> float:
        if planner not in self._gains:
            self._gains[planner] = planner.gain(self._load) * planner.promise(self._load)
        return self._gains[planner]
