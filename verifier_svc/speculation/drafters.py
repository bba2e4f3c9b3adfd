"""The attached drafters: which sequences each gets, within what limits, and how that turned out."""

import logging
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING

import grpc

from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import DrafterEvent, Mode, VerifierEvent, fed_row_bytes
from draftwire.serving.hardware import are_apart
from verifier_svc.engine.scheduler import Load
from verifier_svc.engine.sequence import Sequence, Verdict
from verifier_svc.engine.steps import Step
from verifier_svc.settings import Overlap, VerifierSettings
from verifier_svc.speculation.connection import (
    Dismissal,
    DrafterConnection,
    DraftLimits,
    DraftState,
    Stage,
)
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.feed import FeatureFeed, messages
from verifier_svc.speculation.gain import Gain
from verifier_svc.speculation.placement import Placement
from verifier_svc.speculation.planner import Planner, Result

if TYPE_CHECKING:
    from verifier_svc.engine.engine import Engine

log = logging.getLogger(__name__)

EARLY_TREES = 4


class Undrafted(StrEnum):
    """Why a sequence had no tree in a step."""

    PLAIN = "plain"
    NO_DRAFTER = "no_drafter"
    CATCHING_UP = "catching_up"
    NO_GUESS = "no_guess"
    NO_GAIN = "no_gain"
    NO_ROOM = "no_room"
    ENDING = "ending"


class DrafterPool:
    def __init__(self, engine: "Engine", settings: VerifierSettings) -> None:
        self._target, self._features = engine.target, engine.features
        self._scheduler, self._costs, self._feed = engine.scheduler, Costs(), FeatureFeed(engine)
        self._timeout, self._overlap = settings.draft_timeout, settings.overlap
        self._patience = settings.draft_patience
        self.connections: dict[DrafterConnection, dict[Mode, Planner]] = {}
        self._has_timed_out, self.gain = False, Gain(self._costs)

    def attach(self, connection: DrafterConnection) -> None:
        """After a timeout, newcomers start on trial: one that is still slow stalls nothing more."""
        connection.on_trial, hello = self._has_timed_out, connection.hello
        connection.row_bytes = fed_row_bytes(hello.features, hello.kv, self._target.kv_format)
        self.connections[connection] = {
            mode: Planner(self._costs, may_back_off=not hello.fixed_budget) for mode in hello.modes
        }
        needs = [each.hello.features for each in self.connections if each.hello.features]
        self._features.keep(layer for each in needs for layer in each.layers)
        self._target.set_aux_layers(self._features.layers)
        log.info(
            "drafter %s attached, with overlap %s",
            connection.name,
            ("off", "on")[self._overlaps(connection)],
        )

    def detach(self, connection: DrafterConnection, dismissal: Dismissal | None = None) -> None:
        """Its sequences go on plainly until another drafter takes them."""
        if not self.connections.pop(connection, None):
            return
        if dismissal:
            log.warning("dropped drafter %s: %s", connection.name, dismissal.reason)
            connection.send(dismissal)
        else:
            log.info("drafter %s left", connection.name)

    def receive(
        self,
        connection: DrafterConnection,
        events: Iterable[DrafterEvent],
        arrived: float | None = None,
    ) -> None:
        """`arrived` is by `time.monotonic`, for events that have waited out a pass."""
        now = arrived or time.monotonic()
        try:
            for event in events if connection in self.connections else ():
                connection.receive(event, vocab_size=self._target.vocab_size, now=now)
        except ProtocolError as error:
            self.detach(connection, Dismissal(grpc.StatusCode.INVALID_ARGUMENT, str(error)))

    def with_groups(self, load: Load) -> Load:
        """Splits the batch if one half should be drafted while the other is verified."""
        alternate = load.sequences > 1 and any(
            self._overlap == Overlap.ON or planner.gains_by_alternating(load)
            for connection, planners in self.connections.items()
            if connection.states and self._overlaps(connection)
            for planner in planners.values()
            if not planner.is_backing_off(load)
        )
        return replace(load, groups=2) if alternate else load

    def send_events(self, load: Load) -> None:
        """Sends the last step's verdicts, and finds drafters for the sequences that have none."""
        placement = Placement(self.connections, load, self._overlaps)
        events = {each: self._events(each, load, placement) for each in self.connections}
        states = self._states()
        for sequence in self._scheduler.running:
            is_free = not sequence.request.plain and sequence not in states
            if place := is_free and placement.best(sequence):
                connection, mode = place
                events[connection].append(connection.open(sequence, mode))
        for connection, own in events.items():
            for message in messages([*own, *self._feed.for_prefills(connection)]):
                connection.send(message)

    def undrafted(self, sequences: Iterable[Sequence]) -> dict[Sequence, Undrafted]:
        """Why each that has no tree for the next step has none. A first step needs no reason."""
        states = self._states()
        bare = [each for each in sequences if each.usage.steps and not each.tree]
        return {each: self._why_undrafted(each, states.get(each)) for each in bare}

    def stalled(self) -> set[Sequence]:
        """Notes late drafters, and drops overdue ones. Gives what must still wait for the former.

        An unseeded sequence waits until the timeout, which is for faults only: stepping without a
        late tree would favour small trees.
        """
        now, stalled = time.monotonic(), set[Sequence]()
        for connection in list(self.connections):
            asked = min((each.asked_at for each in connection.due()), default=now)
            if min(asked, connection.tried_since() or now) + self._timeout <= now:
                reason = f"no tree within --draft-timeout ({self._timeout:g} s)"
                self.detach(connection, Dismissal(grpc.StatusCode.DEADLINE_EXCEEDED, reason))
                self._has_timed_out = True
                continue
            if asked + connection.patience(self._patience) < now:
                connection.note_lateness()
            if connection.is_late:
                stalled.update(each.sequence for each in connection.due())
        return stalled

    def time_to_wait(self, sequences: Collection[Sequence]) -> float:
        """How long to wait for their trees before `stalled` is asked again, or 0 if none is due."""
        ends = []
        for connection in self.connections:
            if asked := [e.asked_at for e in connection.due() if e.sequence in sequences]:
                patience = math.inf if connection.is_late else connection.patience(self._patience)
                ends.append(min(asked) + min(patience, self._timeout))
        return max(1e-3, min(ends) - time.monotonic()) if ends else 0

    def record(self, load: Load, step: Step, verdicts: list[Verdict]) -> None:
        """Keeps a step's verdicts to be sent, and shows each planner what its trees brought."""
        self._costs.record(step.rows, step.sequences, step.context, step.end - step.start)
        self.gain.record(step, verdicts, load.sequences)
        states, by_sequence = self._states(), {each.sequence: each for each in verdicts}
        for sequence, state in states.items():
            state.unsent = by_sequence.get(sequence)
        last = max((each.drafted_at for each in _drafted(states.values())), default=0)
        for connection, planners in self.connections.items():
            for mode, planner in planners.items():
                connection.prefills[mode].fade()
                own = _drafted(each for each in connection.states.values() if each.mode is mode)
                if load.drafted:
                    planner.record(load, _result(step, own, last))

    def _states(self) -> dict[Sequence, DraftState]:
        return {state.sequence: state for e in self.connections for state in e.states.values()}

    def _why_undrafted(self, sequence: Sequence, state: DraftState | None) -> Undrafted:
        if sequence.request.plain:
            return Undrafted.PLAIN
        if not self.connections or (sequence.budget and not state):  # or lost the one it asked
            return Undrafted.NO_DRAFTER
        if state:
            refusal = Undrafted.NO_ROOM if state.offered else Undrafted.NO_GAIN
            reasons = {Stage.DRAFTED: Undrafted.NO_GUESS, Stage.NO_BUDGET: refusal}
            return reasons.get(state.stage, Undrafted.CATCHING_UP)
        if sequence.useful_nodes <= 1:
            return Undrafted.ENDING
        has_room = any(each.can_take(sequence, mode) for each in self.connections for mode in Mode)
        return Undrafted.NO_GAIN if has_room else Undrafted.NO_ROOM

    def _overlaps(self, connection: DrafterConnection) -> bool:
        if self._overlap == Overlap.AUTO:
            return are_apart(connection.hello.hardware, self._target.hardware)
        return self._overlap == Overlap.ON

    def _events(
        self, connection: DrafterConnection, load: Load, placement: Placement
    ) -> list[VerifierEvent]:
        events: list[VerifierEvent] = [
            *connection.closes(partial(placement.is_unwanted, connection))
        ]
        # A verdict asks for a tree, so the features that it takes go before it.
        events += self._feed.for_trees(connection)
        if modes := {state.mode for state in connection.states.values() if state.unsent}:
            planners, room = self.connections[connection], self._target.logit_rows // load.sequences
            nodes = min(connection.max_nodes, room - 1)
            if any(each.has_match for each in connection.states.values()):
                planners[Mode.LOOKUP].wake(load)
            priced = () if connection.hello.fixed_budget else modes
            events += connection.verdicts(
                DraftLimits(
                    prices={mode: planners[mode].prices(load, nodes) for mode in priced},
                    early_trees=EARLY_TREES * (load.sequences == 1 and self._overlaps(connection)),
                    max_context=self._target.max_context,
                    max_nodes=nodes,
                )
            )
        return events


def _drafted(states: Iterable[DraftState]) -> list[DraftState]:
    """Those whose tree the last step verified."""
    return [each for each in states if each.unsent and each.stage is Stage.DRAFTED]


def _result(step: Step, drafted: list[DraftState], last_tree_at: float) -> Result:
    """Once their own trees had come, the rest of the wait was for other drafters."""
    verdicts = [each.unsent for each in drafted if each.unsent]
    others_wait = last_tree_at - max((each.drafted_at for each in drafted), default=0)
    return Result(
        step.rows,
        max(0, step.start - step.idle_since - others_wait),
        trees=len(verdicts),
        nodes=sum(len(each.tree) for each in verdicts),
        accepted=sum(len(each.path) for each in verdicts),
        latency=max((each.latency for each in drafted), default=0),
    )
