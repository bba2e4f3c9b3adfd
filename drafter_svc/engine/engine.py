"""The drafter's step: one batch of the trees that are due, for all verifiers, else other work."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from drafter_svc.engine.session import Compile, Send, Session
from drafter_svc.engine.watch import HeadWatch
from drafter_svc.methods.base import Drafter
from drafter_svc.tree.sequence import Phase, Sequence
from drafter_svc.work import Observer, Work
from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import (
    Crowding,
    DrafterEvent,
    Hello,
    Mode,
    VerifierEvent,
    Welcome,
)

GRAMMAR_POLL = 0.005  # seconds


class _Place(NamedTuple):
    session: Session
    sequence_id: int


_Batch = dict[Sequence, _Place]
_Events = dict[Session, list[DrafterEvent]]


class Engine:
    """A drafting method, and a session for each verifier. It belongs to the model thread."""

    def __init__(self, drafter: Drafter, hello: Hello, compile_guide: Compile | None) -> None:
        self.drafter, self.hello, self._compile_guide = drafter, hello, compile_guide
        self.observer, self._watch = Observer(), HeadWatch() if drafter.features else None
        self._sessions: dict[Session, int] = {}  # with the crowding that each was last told of

    def new_session(
        self, target: Welcome, send: Send, random: np.random.Generator, scope: str = ""
    ) -> Session:
        """Any thread may ask. It is worked for once it is attached."""
        return Session(
            self.drafter,
            target,
            send,
            random,
            scope=scope,
            has_room=lambda: self.open_sequences() < self.hello.max_sequences,
            compile_guide=self._compile_guide,
            observer=self.observer,
            watch=self._watch,
        )

    def attach(self, session: Session) -> None:
        self._sessions[session] = 0

    def detach(self, session: Session) -> None:
        """Detaching it again does nothing."""
        if self._sessions.pop(session, None) is not None:
            session.close()

    def receive(
        self, session: Session, events: list[VerifierEvent], drop: Callable[[ProtocolError], object]
    ) -> None:
        """A verifier that breaks the protocol is detached, and costs the others nothing."""
        try:
            if session in self._sessions:
                session.receive(events)
        except ProtocolError as error:
            self.detach(session)
            drop(error)

    def open_sequences(self) -> int:
        """Any thread may ask."""
        return sum(len(each.sequences) for each in list(self._sessions))

    def step(self) -> float | None:
        """Returns how long to wait for events, as a ModelThread takes it."""
        if self.work():
            return 0
        return GRAMMAR_POLL if any(each.compiling for each in self._sessions) else None

    def work(self) -> bool:
        """Does one piece of work, if there is any. Trees come first, as they are awaited."""
        self._report_crowding()
        worked = self._work()
        for session in self._sessions:
            session.report_traces()
        return worked

    def _report_crowding(self) -> None:
        total = self.open_sequences()
        for session, told in self._sessions.items():
            if (others := total - len(session.sequences)) != told:
                self._sessions[session] = others
                session.send([Crowding(others)])

    def _work(self) -> bool:
        places = {
            sequence: _Place(session, sequence_id)
            for session in self._sessions
            for sequence_id, sequence in session.workable().items()
        }
        due = [each for each in places if each.phase is Phase.DUE]
        new = (each for each in places if each.phase is Phase.PREFILLING)
        behind = filter(self.drafter.can_prefill, new)
        chosen = due or sorted(behind, key=lambda each: len(each.tokens))  # the shortest first
        if not chosen:
            return any(session.work_ahead() for session in self._sessions)
        # Lookup goes first and alone, so that it is not charged for a model's time.
        chosen = [each for each in chosen if each.mode is Mode.LOOKUP] or chosen
        start = time.perf_counter()
        batch = {each: places[each] for each in chosen if self.drafter.reserve(each)}
        for session, sequence_id in (places[each] for each in chosen if each not in batch):
            session.decline(sequence_id)

        outgoing: _Events = defaultdict(list)
        work = self._draft(batch, start, outgoing) if due else self._prefill(batch, start, outgoing)
        for session, events in outgoing.items():
            session.send(events)
        self.observer.worked(work)
        return True

    def _draft(self, batch: _Batch, start: float, outgoing: _Events) -> Work:
        trees = self.drafter.draft(list(batch))
        work = Work("draft", start, time.perf_counter(), len(batch))
        for (session, sequence_id), tree in zip(batch.values(), trees, strict=True):
            outgoing[session].append(session.drafted(sequence_id, tree, work))
        return work

    def _prefill(self, batch: _Batch, start: float, outgoing: _Events) -> Work:
        done = self.drafter.prefill(list(batch))
        work = Work("prefill", start, time.perf_counter(), len(batch))
        for sequence, (session, sequence_id) in batch.items():
            if ready := session.prefilled(sequence_id, work, is_whole=sequence in done):
                outgoing[session].append(ready)
        return work
