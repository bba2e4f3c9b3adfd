"""The verifier's end of one drafter's stream: what that drafter knows, and what it owes."""

import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from statistics import median
from weakref import WeakSet

import grpc

from draftwire.errors import ProtocolError
from draftwire.protocol import speculation as protocol
from draftwire.protocol.speculation import (
    Close,
    Crowding,
    Decline,
    Draft,
    DrafterEvent,
    Hello,
    Match,
    Mode,
    Open,
    Prices,
    Ready,
    VerifierEvent,
)
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import MAX_NODES
from verifier_svc.engine.scheduler import Scheduler
from verifier_svc.engine.sequence import Sequence, SequenceStatus, Verdict
from verifier_svc.speculation.prefills import Prefills

SLACK = 3  # times its usual time, for which a slow drafter's tree is not late


@dataclass(frozen=True)
class Dismissal:
    """Ends a drafter's stream."""

    code: grpc.StatusCode
    reason: str


@dataclass(frozen=True)
class DraftLimits:
    """What one round of verdicts allows the next trees."""

    prices: Mapping[Mode, Prices]  # empty for a fixed budget
    early_trees: int
    max_context: int  # the target's
    max_nodes: int  # the drafter's, or fewer if the pass has no room for the logits of so many


class Stage(Enum):
    """Where a sequence stands with its drafter. The last four follow a verdict."""

    PREFILLING = auto()  # the drafter has not reported it ready
    READY = auto()  # it gets a budget once its features are sent, unless the drafter is on trial
    NO_BUDGET = auto()
    DUE = auto()  # its step waits for the tree
    DRAFTED = auto()
    LATE = auto()  # its step goes on without the tree


@dataclass
class DraftState:
    """What a drafter knows of one sequence."""

    sequence: Sequence
    mode: Mode
    step: int  # that of the last verdict sent
    unread: int  # the tokens that its prefill was expected to run
    keys: list[bytes] = field(default_factory=list)  # of its pages, which outlast the sequence's
    stage: Stage = Stage.PREFILLING
    unsent: Verdict | None = None
    features_end: int = 0  # the position after the last one sent
    has_match: bool = False  # reported since the last verdict sent
    offered: int = 0  # this and the next four are of that verdict
    budget: int = 0  # the nodes offered, if there were pages for them
    early_trees: int = 0
    asked_at: float = 0.0
    assumable: Path = ()  # what it committed, if an early tree may answer it
    drafted_at: float = 0.0  # when its tree came
    tried_at: float = 0.0  # when it was first asked for a tree that was not awaited to the end
    early: dict[Path, Draft] = field(default_factory=dict)  # for the next verdict

    @property
    def latency(self) -> float:
        return max(0, self.drafted_at - self.asked_at)

    @property
    def lacks_features(self) -> bool:
        """For a drafter that takes any."""
        return self.mode is Mode.MODEL and self.features_end < self.sequence.table.length

    @property
    def traceparent(self) -> str:
        """Of the step that used this drafter's tree, once that has run."""
        has_run = self.stage is Stage.DRAFTED and self.unsent
        return self.sequence.step_traceparent if has_run else ""


@dataclass(eq=False)
class DrafterConnection:
    name: str
    hello: Hello
    send: Callable[[list[VerifierEvent] | Dismissal], object]
    scheduler: Scheduler
    is_in_process: bool = False  # so its events are not encoded
    states: dict[int, DraftState] = field(default_factory=dict)  # by the id that it knows them by
    opened: int = 0
    row_bytes: int = 0  # of each position in its Features; 0 if it gets none
    crowding: int = 0  # its sequences of other verifiers
    # On trial, it is asked for trees that are neither awaited nor used, until one comes in time.
    on_trial: bool = False
    # The same holds while it is late, but the trees that are due already are still awaited.
    is_late: bool = False

    def __post_init__(self) -> None:
        self._latencies = deque([0.0], maxlen=5)
        self.declined = {mode: WeakSet[Sequence]() for mode in Mode}
        # Lookup indexes each sequence afresh.
        self.prefills = {Mode.MODEL: Prefills(self.hello.cache_tokens), Mode.LOOKUP: Prefills(0)}

    @property
    def max_nodes(self) -> int:
        return min(MAX_NODES, self.hello.max_nodes)

    @property
    def fullness(self) -> float:
        """The share of the drafter's places that are taken, by any verifier."""
        places = self.hello.max_sequences
        return (len(self.states) + self.crowding) / places if places else 1

    def can_take(self, sequence: Sequence, mode: Mode, *, has_place: bool = False) -> bool:
        is_able = mode in self.hello.modes and sequence not in self.declined[mode]
        # The first tree follows the next step, so a limit of 1 would be spent by then.
        return is_able and self._reach(sequence, mode) > 1 and (has_place or self.fullness < 1)

    def open(self, sequence: Sequence, mode: Mode) -> Open:
        """Where the target shares no work among requests, a random salt keeps the draft from it."""
        sequence_id, self.opened = self.opened, self.opened + 1
        unread = self.prefills[mode].unread(sequence)
        self.states[sequence_id] = DraftState(sequence, mode, sequence.usage.steps, unread)
        return Open(
            sequence_id,
            tuple(sequence.tokens),
            sequence.usage.prompt_tokens,
            sequence.rules,
            sequence.request.cache_salt if sequence.table.caching else secrets.token_hex(),
            sequence.traceparent,
            mode,
            sequence.prediction.predicted if sequence.prediction else (),
        )

    def closes(self, is_unwanted: Callable[[DraftState], bool]) -> Iterator[Close]:
        for sequence_id, state in list(self.states.items()):
            sequence = state.sequence
            is_over = sequence.status is not SequenceStatus.RUNNING
            is_over |= self._reach(sequence, state.mode) < 1
            if is_over or (not sequence.budget and (sequence.paused or is_unwanted(state))):
                del self.states[sequence_id]
                if state.stage is not Stage.PREFILLING:
                    self.prefills[state.mode].note_read(state.keys)
                tokens = state.unsent.tokens if state.unsent else ()
                yield Close(sequence_id, state.traceparent, tokens)

    def verdicts(self, limits: DraftLimits) -> Iterator[protocol.Verdict]:
        """The unsent ones. Each also asks for its sequence's next tree."""
        now = time.monotonic()
        for sequence_id, state in self.states.items():
            if not (verdict := state.unsent):
                continue
            # A path through the tree of a drafter that has left would mean nothing to this one.
            path = verdict.path if state.stage is Stage.DRAFTED else ()
            traceparent, tokens = state.traceparent, verdict.tokens[len(path) :]
            asked, prices = self._ask(state, verdict, limits, now)
            yield protocol.Verdict(
                sequence_id, state.step, path, tokens, asked, prices, state.early_trees, traceparent
            )

    def due(self) -> list[DraftState]:
        return [each for each in self.states.values() if each.stage is Stage.DUE]

    def tried_since(self) -> float | None:
        """When it was asked for the oldest tree that no step waits for."""
        if not (self.on_trial or self.is_late):
            return None
        return min((each.tried_at for each in self.states.values() if each.tried_at), default=None)

    def patience(self, least: float) -> float:
        """The seconds after which a tree is late."""
        return max(least, SLACK * median(self._latencies))

    def note_lateness(self) -> None:
        """Greedy and seeded sequences go on, since no tree can change their tokens."""
        self.is_late = True
        for state in self.due():
            if state.sequence.rules.sampling.repeatable:
                state.stage, state.tried_at = Stage.LATE, state.asked_at

    def receive(self, event: DrafterEvent, *, vocab_size: int, now: float) -> None:
        if isinstance(event, Crowding):
            if event.sequences < self.crowding:
                for each in self.declined.values():
                    each.clear()
            self.crowding = event.sequences
            return
        if event.sequence_id >= self.opened:
            raise ProtocolError(f"sequence {event.sequence_id} was never opened")
        state = self.states.get(event.sequence_id)
        if state is None:
            return  # the event crossed the sequence's close
        if self.is_late and isinstance(event, Draft):
            self._recover(now)
        match event:
            case Ready(_, seconds) if state.stage is Stage.PREFILLING:
                state.stage = Stage.READY
                self.prefills[state.mode].record(max(1, state.unread), seconds)
            case Decline():
                self.declined[state.mode].add(self.states.pop(event.sequence_id).sequence)
            case Match():
                state.has_match = state.mode is Mode.LOOKUP
            case Draft() if self.on_trial:
                self.on_trial = not state.tried_at
            case Draft(_, step, tree, assumed) if assumed and step == state.step + 1:
                if len(state.early) >= state.early_trees:
                    raise ProtocolError(f"more than the {state.early_trees} early trees allowed")
                tree.validate(vocab_size=vocab_size, max_nodes=state.budget)
                state.early[assumed] = event
            case Draft(_, step, tree, assumed) if step == state.step:
                if state.stage is Stage.DUE and assumed in ((), state.assumable):
                    tree.validate(vocab_size=vocab_size, max_nodes=state.budget)
                    self._take(state, event, now)
                    self._latencies.append(state.latency)

    def _recover(self, now: float) -> None:
        if since := self.tried_since():
            self._latencies.append(now - since)
        self.is_late = False
        for state in self.states.values():
            state.tried_at = 0

    def _ask(
        self, state: DraftState, verdict: Verdict, limits: DraftLimits, now: float
    ) -> tuple[int, Prices | None]:
        """Moves the state on to the next step. Returns the node budget to send, and its prices."""
        state.step, state.asked_at, state.unsent = state.step + 1, now, None
        state.keys += state.sequence.table.keys[len(state.keys) :]
        if state.stage is Stage.PREFILLING or (self.row_bytes and state.lacks_features):
            return 0, None
        if state.stage is Stage.READY:
            self.prefills[state.mode].note_read(state.keys)
        nodes, prices = self._offer(state, limits)
        state.offered, state.has_match = nodes, False
        if self.is_late:
            self._await_tree(state, verdict, 0, limits)
            state.stage = Stage.LATE
        if not (self.on_trial or self.is_late):
            nodes = self.scheduler.grant(state.sequence, nodes)
            self._await_tree(state, verdict, nodes, limits)
        else:  # a verdict with no budget cancels those before it, so no tree is owed
            state.tried_at = (state.tried_at or now) if nodes else 0
        return nodes, prices if nodes else None

    def _await_tree(
        self, state: DraftState, verdict: Verdict, budget: int, limits: DraftLimits
    ) -> None:
        """A tree that was drafted ahead for this verdict serves, unless the budget has fallen."""
        state.assumable = verdict.tokens if budget >= state.budget > 0 else ()
        state.budget = budget
        state.early_trees = limits.early_trees if budget else 0
        state.stage = Stage.DUE if budget else Stage.NO_BUDGET
        if early := state.early.get(state.assumable):
            self._take(state, early, state.asked_at)
        state.early.clear()

    def _take(self, state: DraftState, draft: Draft, now: float) -> None:
        self.scheduler.assign(state.sequence, draft)
        state.stage, state.drafted_at = Stage.DRAFTED, now

    def _reach(self, sequence: Sequence, mode: Mode) -> int:
        return min(self._max_context(mode) - len(sequence.tokens), sequence.useful_nodes)

    def _max_context(self, mode: Mode) -> int:
        return self.hello.max_context if mode is Mode.MODEL else sys.maxsize

    def _offer(self, state: DraftState, limits: DraftLimits) -> tuple[int, Prices | None]:
        sequence, mode = state.sequence, state.mode
        nodes, prices = min(limits.max_nodes, self._reach(sequence, mode)), limits.prices.get(mode)
        if prices:
            prices = replace(prices, nodes=prices.nodes[:nodes])
            nodes = len(prices.nodes)
        if nodes and limits.early_trees:  # these lapse if the budget falls, so it is held steady
            room = min(self._max_context(mode), limits.max_context - 1) - len(sequence.tokens)
            nodes = min(limits.max_nodes, room)
        return nodes, prices
