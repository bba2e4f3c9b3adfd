"""The attached drafters: which sequences each has, and which trees are due."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakSet

import grpc

from draftwire.errors import ProtocolError
from draftwire.speculation import (
    Close,
    Decline,
    Draft,
    DrafterEvent,
    Features,
    Hello,
    Open,
    Ready,
    Verdict,
    VerifierEvent,
)
from draftwire.tree import MAX_NODES
from verifier_svc.features import CHUNK_BYTES, FeatureStore
from verifier_svc.sequence import Sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dismissal:
    """Ends a drafter's stream."""

    code: grpc.StatusCode
    reason: str


@dataclass
class Seat:
    """What a drafter knows of one sequence."""

    sequence: Sequence
    length: int
    step: int
    features_end: int = 0  # the position after the last one sent
    ready: bool = False
    budget: int = 0  # above 0 while a tree is due
    drafted: bool = False  # whether the sequence's tree is this drafter's, and not a lost one's


@dataclass(eq=False)
class Link:
    """One drafter's stream."""

    name: str
    hello: Hello
    send: Callable[[list[VerifierEvent] | Dismissal], object]
    seats: dict[int, Seat] = field(default_factory=dict)  # by the id that it knows them by
    opened: int = 0
    declined: WeakSet[Sequence] = field(default_factory=WeakSet)
    deadline: float = 0.0

    @property
    def owes_trees(self) -> bool:
        return any(seat.budget for seat in self.seats.values())

    def node_limit(self, sequence: Sequence) -> int:
        room = self.hello.max_context - len(sequence.tokens)
        return min(MAX_NODES, self.hello.max_nodes, room, sequence.useful_nodes)

    def can_take(self, sequence: Sequence) -> bool:
        # The first tree follows the next step, so a limit of 1 would be spent by then.
        worthwhile = min(self.hello.max_context - len(sequence.tokens), sequence.useful_nodes) > 1
        has_room = len(self.seats) < self.hello.max_sequences
        return worthwhile and has_room and sequence not in self.declined


class DrafterPool:
    def __init__(self, features: FeatureStore, *, vocab_size: int, timeout: float) -> None:
        self._features, self._vocab_size, self._timeout = features, vocab_size, timeout
        self.links: list[Link] = []

    def attach(self, link: Link) -> None:
        self.links.append(link)
        needs = [each.hello.features for each in self.links if each.hello.features]
        self._features.keep(layer for each in needs for layer in each.layers)
        log.info("drafter %s attached", link.name)

    def detach(self, link: Link, dismissal: Dismissal | None = None) -> None:
        """Its sequences go on plainly until another drafter takes them."""
        if link not in self.links:
            return
        self.links.remove(link)
        if dismissal:
            log.warning("dropped drafter %s: %s", link.name, dismissal.reason)
            link.send(dismissal)
        else:
            log.info("drafter %s left", link.name)

    def receive(self, link: Link, events: Iterable[DrafterEvent]) -> None:
        try:
            for event in events if link in self.links else ():
                self._receive(link, event)
        except ProtocolError as error:
            self.detach(link, Dismissal(grpc.StatusCode.INVALID_ARGUMENT, str(error)))

    def update(self, running: Iterable[Sequence]) -> None:
        """Tells the drafters what has changed, and finds drafters for sequences that have none."""
        # A verdict asks for a tree, so the features that it takes go before it.
        news = {
            link: [*_closes(link), *self._new_features(link), *self._verdicts(link)]
            for link in self.links
        }
        seated = {seat.sequence for link in self.links for seat in link.seats.values()}
        for sequence in running:
            if sequence.request.plain or sequence in seated:
                continue
            if able := [link for link in self.links if link.can_take(sequence)]:
                link = min(able, key=lambda each: len(each.seats))
                news[link].append(_open(link, sequence))
        for link, events in news.items():
            for message in _messages([*events, *self._new_features(link)]):
                link.send(message)

    def time_to_wait(self) -> float:
        """How long to wait for the trees that are due, or 0 if none is. Drops overdue drafters.

        The timeout is for faults only: stepping without a late tree would favour small trees.
        """
        now, waits = time.monotonic(), []
        for link in [link for link in self.links if link.owes_trees]:
            if link.deadline > now:
                waits.append(link.deadline - now)
            else:
                reason = f"no tree within --draft-timeout ({self._timeout:g} s)"
                self.detach(link, Dismissal(grpc.StatusCode.DEADLINE_EXCEEDED, reason))
        return min(waits, default=0)

    def _receive(self, link: Link, event: DrafterEvent) -> None:
        if event.sequence_id >= link.opened:
            raise ProtocolError(f"sequence {event.sequence_id} was never opened")
        seat = link.seats.get(event.sequence_id)
        if seat is None:
            return  # the event crossed the sequence's close
        match event:
            case Ready():
                seat.ready = True
            case Decline():
                link.declined.add(link.seats.pop(event.sequence_id).sequence)
            case Draft(_, step, tree) if seat.budget and step == seat.step:
                tree.validate(vocab_size=self._vocab_size, max_nodes=seat.budget)
                seat.budget, seat.drafted, seat.sequence.tree = 0, True, tree

    def _new_features(self, link: Link) -> Iterator[Features]:
        if not (needs := link.hello.features):
            return
        for sequence_id, seat in link.seats.items():
            table = seat.sequence.table
            if table.length > seat.features_end:
                for start, data in self._features.read(table, needs, seat.features_end):
                    yield Features(sequence_id, start, data)
                seat.features_end = table.length

    def _verdicts(self, link: Link) -> Iterator[Verdict]:
        for sequence_id, seat in link.seats.items():
            sequence = seat.sequence
            if sequence.usage.steps == seat.step:
                continue
            # Pages are taken for the budget, so that no tree is refused for its own size.
            limit = link.node_limit(sequence)
            can_draft = seat.ready and len(sequence.pending) == 1  # not just preempted
            if can_draft and sequence.table.reserve(len(sequence.tokens) + limit):
                seat.budget, link.deadline = limit, time.monotonic() + self._timeout
            path, seat.drafted = sequence.last_path if seat.drafted else (), False
            tokens = tuple(sequence.tokens[seat.length + len(path) :])
            seat.length, seat.step = len(sequence.tokens), sequence.usage.steps
            yield Verdict(sequence_id, seat.step, path, tokens, seat.budget)


def _closes(link: Link) -> Iterator[Close]:
    for sequence_id, seat in list(link.seats.items()):
        if seat.sequence.ended or link.node_limit(seat.sequence) < 1:
            del link.seats[sequence_id]
            yield Close(sequence_id)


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


def _open(link: Link, sequence: Sequence) -> Open:
    sequence_id, link.opened = link.opened, link.opened + 1
    link.seats[sequence_id] = Seat(sequence, len(sequence.tokens), sequence.usage.steps)
    tokens, salt = tuple(sequence.tokens), sequence.request.cache_salt
    return Open(sequence_id, tokens, sequence.usage.prompt_tokens, sequence.rules, salt)
