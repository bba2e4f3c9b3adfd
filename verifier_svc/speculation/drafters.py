"""The attached drafters: which sequences each gets, within what limits, and how that turned out."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING

import grpc

from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import DrafterEvent, Features, VerifierEvent
from draftwire.serving.hardware import are_apart
from verifier_svc.engine.features import CHUNK_BYTES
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
from verifier_svc.speculation.planner import Planner, Result

if TYPE_CHECKING:
    from verifier_svc.engine.engine import Engine

log = logging.getLogger(__name__)

EARLY_TREES = 4
FADING = 0.999  # for each step, so that a slow prefill is tried again in the end
LONG_ANSWER = 256  # the most tokens that an answer is expected still to have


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
        self._scheduler, self._costs = engine.scheduler, Costs()
        self._timeout, self._overlap = settings.draft_timeout, settings.overlap
        self.connections: dict[DrafterConnection, Planner] = {}
        self._has_timed_out = False

    def attach(self, connection: DrafterConnection) -> None:
        """After a timeout, newcomers start on trial: one that is still slow stalls nothing more."""
        connection.on_trial = self._has_timed_out
        self.connections[connection] = Planner(
            self._costs, may_back_off=not connection.hello.fixed_budget
        )
        needs = [each.hello.features for each in self.connections if each.hello.features]
        self._features.keep(layer for each in needs for layer in each.layers)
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
            for connection, planner in self.connections.items()
            if connection.states and self._overlaps(connection)
        )
        return replace(load, groups=2) if alternate else load

    def send_events(self, load: Load) -> None:
        """Sends the last step's verdicts, and finds drafters for the sequences that have none."""
        events = {each: self._events(each, load) for each in self.connections}
        states, running = self._states(), self._scheduler.running
        if unopened := [each for each in running if not each.request.plain and each not in states]:
            gains = {each: p.gain(load) * p.promise(load) for each, p in self.connections.items()}
            for sequence in unopened:
                if able := [each for each in gains if self._pays(each, sequence, gains[each])]:
                    connection = min(able, key=lambda each: each.fullness)
                    events[connection].append(connection.open(sequence))
        for connection, own in events.items():
            for message in _messages([*own, *self._new_features(connection)]):
                connection.send(message)

    def undrafted(self, sequences: Iterable[Sequence]) -> dict[Sequence, Undrafted]:
        """Why each that has no tree for the next step has none. A first step needs no reason."""
        states = self._states()
        bare = [each for each in sequences if each.usage.steps and not each.tree]
        return {each: self._why_undrafted(each, states.get(each)) for each in bare}

    def time_to_wait(self, sequences: Collection[Sequence]) -> float:
        """How long to wait for their trees, or 0 if none is due. Drops overdue drafters.

        The timeout is for faults only: stepping without a late tree would favour small trees.
        """
        now, waits = time.monotonic(), []
        for connection in list(self.connections):
            if (since := connection.owes_since(sequences)) is None:
                continue
            if (left := since + self._timeout - now) <= 0:
                reason = f"no tree within --draft-timeout ({self._timeout:g} s)"
                self.detach(connection, Dismissal(grpc.StatusCode.DEADLINE_EXCEEDED, reason))
                self._has_timed_out = True
            elif not connection.on_trial:
                waits.append(left)
        return min(waits, default=0)

    def record(self, load: Load, step: Step, verdicts: list[Verdict]) -> None:
        """Keeps a step's verdicts to be sent, and shows each planner what its trees brought."""
        self._costs.record(step.rows, step.sequences, step.context, step.end - step.start)
        by_sequence = {each.sequence: each for each in verdicts}
        for connection, planner in self.connections.items():
            states = connection.states.values()
            for state in states:
                state.unsent = by_sequence.get(state.sequence)
            drafted = [(e, e.unsent) for e in states if e.unsent and e.stage is Stage.DRAFTED]
            result = Result(
                step.rows,
                step.start - step.idle_since,
                trees=len(drafted),
                nodes=sum(len(verdict.tree) for _, verdict in drafted),
                accepted=sum(len(verdict.path) for _, verdict in drafted),
                latency=max((state.latency for state, _ in drafted), default=0),
            )
            connection.seconds_per_token *= FADING
            if load.drafted:
                planner.record(load, result)

    def _states(self) -> dict[Sequence, DraftState]:
        return {state.sequence: state for e in self.connections for state in e.states.values()}

    def _why_undrafted(self, sequence: Sequence, state: DraftState | None) -> Undrafted:
        if sequence.request.plain:
            return Undrafted.PLAIN
        if not self.connections or (sequence.budget and not state):  # or lost the one it asked
            return Undrafted.NO_DRAFTER
        if state:
            reasons = {Stage.DRAFTED: Undrafted.NO_GUESS, Stage.NO_BUDGET: Undrafted.NO_ROOM}
            return reasons.get(state.stage, Undrafted.CATCHING_UP)
        if sequence.useful_nodes <= 1:
            return Undrafted.ENDING
        has_room = any(each.can_take(sequence) for each in self.connections)
        return Undrafted.NO_GAIN if has_room else Undrafted.NO_ROOM

    def _pays(self, connection: DrafterConnection, sequence: Sequence, gain: float) -> bool:
        """On shared hardware, the gain must also make up for the draft's reading every token."""
        if connection.hello.fixed_budget or not gain:
            return connection.hello.fixed_budget and connection.can_take(sequence)
        to_come = min(sequence.useful_nodes, LONG_ANSWER)
        reading = connection.seconds_per_token * (len(sequence.tokens) + to_come)
        return connection.can_take(sequence) and gain * to_come > (
            0 if self._overlaps(connection) else reading
        )

    def _overlaps(self, connection: DrafterConnection) -> bool:
        if self._overlap == Overlap.AUTO:
            return are_apart(connection.hello.hardware, self._target.hardware)
        return self._overlap == Overlap.ON

    def _events(self, connection: DrafterConnection, load: Load) -> list[VerifierEvent]:
        planner = self.connections[connection]
        events: list[VerifierEvent] = [*connection.closes(backing_off=planner.is_backing_off(load))]
        # A verdict asks for a tree, so the features that it takes go before it.
        events += self._new_features(connection)
        if any(state.unsent for state in connection.states.values()):
            is_fixed, nodes = connection.hello.fixed_budget, connection.max_nodes
            events += connection.verdicts(
                DraftLimits(
                    prices=None if is_fixed else planner.prices(load, nodes),
                    early_trees=EARLY_TREES * (load.sequences == 1 and self._overlaps(connection)),
                    max_context=self._target.max_context,
                )
            )
        return events

    def _new_features(self, connection: DrafterConnection) -> Iterator[Features]:
        if not (needs := connection.hello.features):
            return
        for sequence_id, state in connection.states.items():
            table = state.sequence.table
            if table.length > state.features_end:
                for start, data in self._features.read(table, needs, state.features_end):
                    yield Features(sequence_id, start, data)
                state.features_end = table.length


def _messages(events: list[VerifierEvent]) -> Iterator[list[VerifierEvent]]:
    """As few as hold no more than two chunks of features each."""
    message: list[VerifierEvent] = []
    size = 0
    for event in events:
        message.append(event)
        size += len(event.data) if isinstance(event, Features) else 0
        if size >= CHUNK_BYTES:
            yield message
            message, size = [], 0
    if message:
        yield message
