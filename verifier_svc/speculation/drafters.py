"""The attached drafters: which sequences each gets, on what terms, and how that turned out."""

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
from verifier_svc.engine.features import CHUNK_BYTES, FeatureStore
from verifier_svc.engine.sequence import Sequence
from verifier_svc.settings import Overlap, VerifierSettings
from verifier_svc.speculation.connection import Dismissal, Link, Seat, Terms
from verifier_svc.speculation.costs import Costs
from verifier_svc.speculation.planner import Load, Planner, Result

if TYPE_CHECKING:
    from draftwire.models.runner import ModelRunner

log = logging.getLogger(__name__)

EARLY_TREES = 4
FADING = 0.999  # for each step, so that a slow catch-up is tried again in the end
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
    def __init__(
        self,
        target: "ModelRunner",
        features: FeatureStore,
        costs: Costs,
        settings: VerifierSettings,
    ) -> None:
        self._target, self._features, self._costs = target, features, costs
        self._timeout, self._overlap = settings.draft_timeout, settings.overlap
        self.links: dict[Link, Planner] = {}
        self._has_timed_out = False

    def attach(self, link: Link) -> None:
        """After a timeout, newcomers start on trial: one that is still slow stalls nothing more."""
        link.on_trial = self._has_timed_out
        self.links[link] = Planner(self._costs, may_rest=not link.hello.fixed_budget)
        needs = [each.hello.features for each in self.links if each.hello.features]
        self._features.keep(layer for each in needs for layer in each.layers)
        log.info(
            "drafter %s attached, with overlap %s", link.name, ("off", "on")[self._overlaps(link)]
        )

    def detach(self, link: Link, dismissal: Dismissal | None = None) -> None:
        """Its sequences go on plainly until another drafter takes them."""
        if not self.links.pop(link, None):
            return
        if dismissal:
            log.warning("dropped drafter %s: %s", link.name, dismissal.reason)
            link.send(dismissal)
        else:
            log.info("drafter %s left", link.name)

    def receive(
        self, link: Link, events: Iterable[DrafterEvent], arrived: float | None = None
    ) -> None:
        """`arrived` is by `time.monotonic`, for events that have waited out a pass."""
        now = arrived or time.monotonic()
        try:
            for event in events if link in self.links else ():
                link.receive(event, vocab_size=self._target.vocab_size, now=now)
        except ProtocolError as error:
            self.detach(link, Dismissal(grpc.StatusCode.INVALID_ARGUMENT, str(error)))

    def with_groups(self, load: Load) -> Load:
        """Splits the batch if one half should be drafted while the other is verified."""
        in_turns = load.sequences > 1 and any(
            self._overlap == Overlap.ON or planner.gains_by_turns(load)
            for link, planner in self.links.items()
            if link.seats and self._overlaps(link)
        )
        return replace(load, groups=2) if in_turns else load

    def update(self, running: Iterable[Sequence], load: Load) -> None:
        """Tells the drafters what has changed, and finds drafters for sequences that have none."""
        news = {link: self._news(link, load) for link in self.links}
        seated = self.seats()
        if unseated := [each for each in running if not each.request.plain and each not in seated]:
            gains = {link: e.gain(load) * e.promise(load) for link, e in self.links.items()}
            for sequence in unseated:
                if able := [link for link in gains if self._pays(link, sequence, gains[link])]:
                    link = min(able, key=lambda each: each.fullness)
                    news[link].append(link.open(sequence))
        for link, events in news.items():
            for message in _messages([*events, *self._new_features(link)]):
                link.send(message)

    def seats(self) -> dict[Sequence, Seat]:
        return {seat.sequence: seat for link in self.links for seat in link.seats.values()}

    def why_undrafted(self, sequence: Sequence, seat: Seat | None) -> Undrafted:
        if sequence.request.plain:
            return Undrafted.PLAIN
        if not self.links or (sequence.budget and not seat):  # or lost the one that it asked
            return Undrafted.NO_DRAFTER
        if seat and seat.answer:
            return Undrafted.NO_GUESS
        if seat:
            return Undrafted.NO_ROOM if seat.offered else Undrafted.CATCHING_UP
        if sequence.useful_nodes <= 1:
            return Undrafted.ENDING
        has_room = any(link.can_take(sequence) for link in self.links)
        return Undrafted.NO_GAIN if has_room else Undrafted.NO_ROOM

    def time_to_wait(self, sequences: Collection[Sequence]) -> float:
        """How long to wait for their trees, or 0 if none is due. Drops overdue drafters.

        The timeout is for faults only: stepping without a late tree would favour small trees.
        """
        now, waits = time.monotonic(), []
        for link in list(self.links):
            if (since := link.owes_since(sequences)) is None:
                continue
            if (left := since + self._timeout - now) <= 0:
                reason = f"no tree within --draft-timeout ({self._timeout:g} s)"
                self.detach(link, Dismissal(grpc.StatusCode.DEADLINE_EXCEEDED, reason))
                self._has_timed_out = True
            elif not link.on_trial:
                waits.append(left)
        return min(waits, default=0)

    def record(self, load: Load, *, rows: int, wait: float) -> None:
        """Shows each planner what its drafter's trees brought in the step that has just run."""
        for link, planner in self.links.items():
            stepped = [s for s in link.seats.values() if s.sequence.usage.steps != s.step]
            drafts = [(seat, seat.answer.tree) for seat in stepped if seat.answer]
            result = Result(
                rows,
                wait,
                trees=len(drafts),
                nodes=sum(len(tree) for _, tree in drafts),
                accepted=sum(len(seat.sequence.last_path) for seat, _ in drafts),
                latency=max((seat.latency for seat, _ in drafts), default=0),
            )
            link.seconds_per_token *= FADING
            if load.drafted:
                planner.record(load, result)

    def _pays(self, link: Link, sequence: Sequence, gain: float) -> bool:
        """On shared hardware, the gain must also make up for the draft's reading every token."""
        if link.hello.fixed_budget or not gain:
            return link.hello.fixed_budget and link.can_take(sequence)
        to_come = min(sequence.useful_nodes, LONG_ANSWER)
        reading = link.seconds_per_token * (len(sequence.tokens) + to_come)
        return link.can_take(sequence) and gain * to_come > (0 if self._overlaps(link) else reading)

    def _overlaps(self, link: Link) -> bool:
        if self._overlap == Overlap.AUTO:
            return are_apart(link.hello.hardware, self._target.hardware)
        return self._overlap == Overlap.ON

    def _news(self, link: Link, load: Load) -> list[VerifierEvent]:
        planner = self.links[link]
        news: list[VerifierEvent] = [*link.closes(resting=planner.is_resting(load))]
        # A verdict asks for a tree, so the features that it takes go before it.
        news += self._new_features(link)
        if all(seat.sequence.usage.steps == seat.step for seat in link.seats.values()):
            return news
        prices = None if link.hello.fixed_budget else planner.prices(load, link.max_nodes)
        early_trees = EARLY_TREES * (load.sequences == 1 and self._overlaps(link))
        return [*news, *link.verdicts(Terms(prices, early_trees, self._target.max_context))]

    def _new_features(self, link: Link) -> Iterator[Features]:
        if not (needs := link.hello.features):
            return
        for sequence_id, seat in link.seats.items():
            table = seat.sequence.table
            if table.length > seat.features_end:
                for start, data in self._features.read(table, needs, seat.features_end):
                    yield Features(sequence_id, start, data)
                seat.features_end = table.length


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
