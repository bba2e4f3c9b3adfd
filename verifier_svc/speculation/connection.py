"""The verifier's end of one drafter's stream: what that drafter knows, and what it owes."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakSet

import grpc

from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import (
    MAX_FEATURE_LAYERS,
    PROTOCOL_VERSION,
    Close,
    Crowding,
    Decline,
    Draft,
    DrafterEvent,
    Hello,
    Open,
    Prices,
    Ready,
    Verdict,
    VerifierEvent,
    Welcome,
)
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import MAX_NODES, MAX_PROPOSAL_TOKENS
from verifier_svc.engine.sequence import Sequence

if TYPE_CHECKING:
    from draftwire.models.runner import ModelRunner

REMEMBERED_TOKENS = 256  # the weight of earlier catch-ups against a new one


@dataclass(frozen=True)
class Dismissal:
    """Ends a drafter's stream."""

    code: grpc.StatusCode
    reason: str


@dataclass(frozen=True)
class Terms:
    """What a turn's verdicts offer."""

    prices: Prices | None  # None for a fixed budget
    early_trees: int
    max_context: int  # the target's


@dataclass
class Seat:
    """What a drafter knows of one sequence."""

    sequence: Sequence
    length: int
    step: int
    features_end: int = 0  # the position after the last one sent
    ready: bool = False
    offered: bool = False  # this and the next three are of the last verdict
    budget: int = 0
    early_trees: int = 0
    asked_at: float = 0.0
    assumable: Path = ()  # what it committed, if an early tree may answer it
    answer: Draft | None = None  # the sequence's tree, unless that is a lost drafter's
    latency: float = 0.0  # the answer's
    tried_at: float = 0.0  # when a drafter on trial was first asked for a tree
    early: dict[Path, Draft] = field(default_factory=dict)  # for the next verdict

    @property
    def is_due(self) -> bool:
        return self.budget > 0 and self.answer is None

    @property
    def traceparent(self) -> str:
        """Of the step that used its answer, once that has run."""
        has_run = self.answer and self.sequence.usage.steps != self.step
        return self.sequence.step_traceparent if has_run else ""

    def take(self, draft: Draft, now: float) -> None:
        self.answer, self.sequence.tree = draft, draft.tree
        self.latency = max(0, now - self.asked_at)


@dataclass(eq=False)
class Link:
    name: str
    hello: Hello
    send: Callable[[list[VerifierEvent] | Dismissal], object]
    seats: dict[int, Seat] = field(default_factory=dict)  # by the id that it knows them by
    opened: int = 0
    crowding: int = 0  # its sequences of other verifiers
    declined: WeakSet[Sequence] = field(default_factory=WeakSet)
    seconds_per_token: float = 0.0  # what catching up has lately taken
    # On trial, it is asked for trees that are neither awaited nor used, until one comes in time.
    on_trial: bool = False

    @property
    def max_nodes(self) -> int:
        return min(MAX_NODES, self.hello.max_nodes)

    @property
    def fullness(self) -> float:
        """The share of the drafter's places that are taken, by any verifier."""
        places = self.hello.max_sequences
        return (len(self.seats) + self.crowding) / places if places else 1

    def can_take(self, sequence: Sequence) -> bool:
        # The first tree follows the next step, so a limit of 1 would be spent by then.
        return self._reach(sequence) > 1 and self.fullness < 1 and sequence not in self.declined

    def open(self, sequence: Sequence) -> Open:
        sequence_id, self.opened = self.opened, self.opened + 1
        self.seats[sequence_id] = Seat(sequence, len(sequence.tokens), sequence.usage.steps)
        return Open(
            sequence_id,
            tuple(sequence.tokens),
            sequence.usage.prompt_tokens,
            sequence.rules,
            sequence.request.cache_salt,
            sequence.traceparent,
        )

    def closes(self, *, resting: bool) -> Iterator[Close]:
        for sequence_id, seat in list(self.seats.items()):
            sequence = seat.sequence
            has_left = sequence.ended or (sequence.paused and not sequence.budget)
            if has_left or self._reach(sequence) < 1 or (resting and not seat.is_due):
                del self.seats[sequence_id]
                yield Close(sequence_id, seat.traceparent)

    def verdicts(self, terms: Terms) -> Iterator[Verdict]:
        now = time.monotonic()
        for sequence_id, seat in self.seats.items():
            sequence = seat.sequence
            if sequence.usage.steps == seat.step:
                continue
            path, traceparent = sequence.last_path if seat.answer else (), seat.traceparent
            seat.offered = seat.ready and not self.on_trial
            committed = tuple(sequence.tokens[seat.length :])
            asked, prices = self._offer(sequence, terms) if seat.ready else (0, None)
            budget = 0 if self.on_trial else asked
            if asked != budget:
                seat.tried_at = seat.tried_at or now
            seat.assumable = committed if budget >= seat.budget > 0 else ()
            seat.length, seat.step = len(sequence.tokens), sequence.usage.steps
            seat.budget, seat.early_trees = budget, terms.early_trees if budget else 0
            seat.asked_at, seat.answer, sequence.budget = now, None, budget
            if early := seat.early.get(seat.assumable):
                seat.take(early, now)
            seat.early.clear()
            tokens = committed[len(path) :]
            yield Verdict(
                sequence_id, seat.step, path, tokens, asked, prices, seat.early_trees, traceparent
            )

    def owes_since(self, sequences: Collection[Sequence]) -> float | None:
        """When it was asked for the oldest tree that is due for these, or that its trial needs."""
        seats = self.seats.values()
        if self.on_trial:
            return min((each.tried_at for each in seats if each.tried_at), default=None)
        due = (each.asked_at for each in seats if each.is_due and each.sequence in sequences)
        return min(due, default=None)

    def receive(self, event: DrafterEvent, *, vocab_size: int, now: float) -> None:
        if isinstance(event, Crowding):
            if event.sequences < self.crowding:
                self.declined.clear()
            self.crowding = event.sequences
            return
        if event.sequence_id >= self.opened:
            raise ProtocolError(f"sequence {event.sequence_id} was never opened")
        seat = self.seats.get(event.sequence_id)
        if seat is None:
            return  # the event crossed the sequence's close
        match event:
            case Ready(_, seconds) if not seat.ready:
                seat.ready = True
                excess = seconds - seat.length * self.seconds_per_token
                self.seconds_per_token += excess / (seat.length + REMEMBERED_TOKENS)
            case Decline():
                self.declined.add(self.seats.pop(event.sequence_id).sequence)
            case Draft() if self.on_trial:
                self.on_trial = not seat.tried_at
            case Draft(_, step, tree, assumed) if assumed and step == seat.step + 1:
                if len(seat.early) >= seat.early_trees:
                    raise ProtocolError(f"more than the {seat.early_trees} early trees allowed")
                tree.validate(vocab_size=vocab_size, max_nodes=seat.budget)
                seat.early[assumed] = event
            case Draft(_, step, tree, assumed) if step == seat.step:
                if seat.is_due and assumed in ((), seat.assumable):
                    tree.validate(vocab_size=vocab_size, max_nodes=seat.budget)
                    seat.take(event, now)

    def _reach(self, sequence: Sequence) -> int:
        return min(self.hello.max_context - len(sequence.tokens), sequence.useful_nodes)

    def _offer(self, sequence: Sequence, terms: Terms) -> tuple[int, Prices | None]:
        length, prices = len(sequence.tokens), terms.prices
        budget = min(self.max_nodes, self._reach(sequence))
        if prices:
            prices = replace(prices, nodes=prices.nodes[:budget])
            budget = len(prices.nodes)
        if budget and terms.early_trees:  # these lapse if the budget falls, so it is held steady
            room = min(self.hello.max_context, terms.max_context - 1) - length
            budget = min(self.max_nodes, room)
        # Pages are taken for the budget, so that no tree is refused for its own size.
        is_decoding = len(sequence.pending) == 1  # and not just preempted
        if budget and is_decoding and sequence.table.reserve(length + budget):
            return budget, prices
        return 0, None


def welcome_of(target: "ModelRunner") -> Welcome:
    return Welcome(target.checkpoint.name, target.vocab_size, MAX_NODES, MAX_PROPOSAL_TOKENS)


def mismatch(hello: Hello, target: "ModelRunner") -> str | None:
    """Why this drafter can never work for this target, if it cannot."""
    model, layers, width = (
        target.checkpoint.name,
        target.blueprint.kv.layers,
        target.blueprint.width,
    )
    if hello.protocol_version != PROTOCOL_VERSION:
        return f"the drafter speaks protocol {hello.protocol_version}, not {PROTOCOL_VERSION}"
    if hello.tokenizer_fingerprint not in ("", target.checkpoint.tokenizer_fingerprint):
        return f"the draft model's tokenizer differs from that of the target, {model}"
    if not hello.max_nodes:
        return "the drafter's hello allows no nodes"
    if not (needs := hello.features):
        return None
    if (needs.target_layers, needs.width) != (layers, width):
        return (
            f"the draft is for a target of {needs.target_layers} layers of width {needs.width},"
            f" and {model} has {layers} of width {width}"
        )
    if not 0 < len(needs.layers) <= MAX_FEATURE_LAYERS or max(needs.layers) > layers + 1:
        return f"the drafter must ask for 1 to {MAX_FEATURE_LAYERS} of layers 0 to {layers + 1}"
    return None
