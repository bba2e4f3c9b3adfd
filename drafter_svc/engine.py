"""The drafter's turn: follow the verdicts, draft the trees that are due, else work ahead."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.ahead import Ahead
from drafter_svc.calibration import Calibration
from drafter_svc.drafter import Drafter, Sequence
from drafter_svc.work import Observer, Work
from draftwire.guide import Guide
from draftwire.shaping import Shaper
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
    Welcome,
)
from draftwire.tree import ROOT, Tree

if TYPE_CHECKING:
    from draftwire.grammar.state import GrammarState

log = logging.getLogger(__name__)

Compile = Callable[[Guide], "Future[GrammarState]"]

GRAMMAR_POLL = 0.005  # seconds
LEARNED_GUESSES = 4


class Session:
    """One stream's sequences. Does no I/O, and belongs to the model thread."""

    def __init__(
        self,
        drafter: Drafter,
        target: Welcome,
        send: Callable[[list[DrafterEvent]], object],
        random: np.random.Generator,
        compile_guide: Compile | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._drafter, self._target, self._send, self._random = drafter, target, send, random
        self._compile, self._observer = compile_guide, observer or Observer()
        self._to_trace: list[tuple[Work, str]] = []  # once the trees that are due have gone
        self.sequences: dict[int, Sequence] = {}
        self.compiling: dict[int, Future[GrammarState]] = {}  # no work is done on these yet
        self._calibration = Calibration()
        self._ahead: dict[int, Ahead | None] = {}  # None if the method could not

    def receive(self, events: Iterable[VerifierEvent]) -> None:
        for event in events:
            # An event may cross our decline of its sequence.
            known = self.sequences.get(event.sequence_id)
            match event:
                case Open(sequence_id, tokens, prompt_length, rules, cache_salt, traceparent):
                    [random] = self._random.spawn(1)
                    self.sequences[sequence_id] = Sequence(
                        list(tokens),
                        prompt_length,
                        rules,
                        cache_salt,
                        random,
                        self._target,
                        self._calibration,
                        traceparent=traceparent,
                    )
                    self._open(sequence_id)
                case Features(_, start, data) if known:
                    self._drafter.take_features(known, start, data)
                case Verdict() if known:
                    self._follow(known, event)
                case Close(sequence_id, traceparent) if known:
                    self._trace(known, traceparent)
                    self._drafter.close(self.sequences.pop(sequence_id))
                    self.compiling.pop(sequence_id, None)
                    self._ahead.pop(sequence_id, None)

    def close(self) -> None:
        self.receive([Close(sequence_id) for sequence_id in self.sequences])

    def work(self) -> bool:
        """Does one piece of work, if there is any. Trees come first, as they are awaited."""
        worked = self._work()
        while self._to_trace:
            self._observer.trace(*self._to_trace.pop())
        return worked

    def _work(self) -> bool:
        self._take_grammars()
        opened = {id_: each for id_, each in self.sequences.items() if id_ not in self.compiling}
        due = {id_: each for id_, each in opened.items() if each.due}
        chosen = due or {
            id_: each
            for id_, each in opened.items()
            if not each.ready and self._drafter.can_catch_up(each)
        }
        if not chosen:
            return any(self._work_ahead(*each) for each in opened.items())
        start = time.perf_counter()
        declined = [id_ for id_, each in chosen.items() if not self._drafter.reserve(each)]
        self.receive(map(Close, declined))
        ids = {each: id_ for id_, each in chosen.items() if id_ in self.sequences}

        work, events = self._draft(ids, start) if due else self._catch_up(ids, start)
        if events := [*map(Decline, declined), *events]:
            self._send(events)
        self._observer.worked(work)
        return True

    def _draft(self, ids: dict[Sequence, int], start: float) -> tuple[Work, list[DrafterEvent]]:
        trees = self._drafter.draft(list(ids))
        work = Work("draft", start, time.perf_counter(), len(ids))
        for sequence, tree in zip(ids, trees, strict=True):
            sequence.due, sequence.tree, sequence.ready, sequence.work = False, tree, True, work
        seconds = work.end - start
        return work, [Draft(ids[each], each.step, each.tree, seconds=seconds) for each in ids]

    def _catch_up(self, ids: dict[Sequence, int], start: float) -> tuple[Work, list[DrafterEvent]]:
        caught_up = self._drafter.catch_up(list(ids))
        work = Work("prefill", start, time.perf_counter(), len(ids))
        for sequence in ids:
            sequence.catching_up += (work.end - start) / len(ids)
            sequence.work = replace(sequence.work or work, end=work.end)
        for sequence in caught_up:
            sequence.ready = True
            self._trace(sequence, "")
        return work, [Ready(ids[each], each.catching_up) for each in caught_up]

    def _trace(self, sequence: Sequence, step_traceparent: str) -> None:
        """Hands its last work over, if the verifier keeps the span that this served."""
        work, sequence.work = sequence.work, None
        parent = sequence.traceparent if work and work.phase == "prefill" else step_traceparent
        if work and parent:
            self._to_trace.append((work, parent))

    def _work_ahead(self, id_: int, sequence: Sequence) -> bool:
        if sequence.early_trees and id_ not in self._ahead:
            growth = self._drafter.ahead(sequence)
            self._ahead[id_] = Ahead(sequence, growth) if growth else None
        ahead = self._ahead.get(id_)
        if not ahead or ahead.done:
            return False
        ahead.advance()
        if ahead.trees:
            trees = ahead.trees.items()
            self._send([Draft(id_, sequence.step + 1, tree, assumed) for assumed, tree in trees])
            self._observer.worked(Work("ahead", ahead.start, ahead.end))
        return True

    def _follow(self, sequence: Sequence, verdict: Verdict) -> None:
        committed = (*(sequence.tree.tokens[node] for node in verdict.path), *verdict.tokens)
        ahead, early = self._ahead.pop(verdict.sequence_id, None), None
        if ahead and verdict.node_budget >= sequence.budget:
            start, was_sent, early = time.perf_counter(), ahead.done, ahead.tree_for(committed)
            if early is not None and not was_sent:
                seconds = time.perf_counter() - start
                self._send([Draft(verdict.sequence_id, verdict.step, early, committed, seconds)])
        if sequence.ready:
            self._trace(sequence, verdict.traceparent)
        if ahead and early is not None:
            sequence.work = Work("ahead", ahead.start, ahead.end)
        self._learn(sequence, verdict.path, committed)
        self._drafter.rollback(sequence, verdict.path)

        count = len(committed)
        below = sequence.guessed.items() if early is not None else ()
        sequence.guessed = {path[count:]: each for path, each in below if path[:count] == committed}
        sequence.tokens += committed
        sequence.step, sequence.tree = verdict.step, early or Tree()
        sequence.budget, sequence.prices = verdict.node_budget, verdict.prices
        sequence.early_trees = verdict.early_trees
        sequence.due = bool(verdict.node_budget) and early is None

    def _learn(self, sequence: Sequence, path: tuple[int, ...], committed: tuple[int, ...]) -> None:
        children = sequence.tree.children()
        for depth, node in enumerate((ROOT, *path)):
            if guesses := sequence.guessed.get(committed[:depth]):
                # A chosen token is right or wrong even if it was not sent. A drawn one is neither.
                count = len(children[node]) if guesses.drawn_from else LEARNED_GUESSES
                self._calibration.learn(guesses, sequence.rules.sampling, count, committed[depth])

    def _open(self, sequence_id: int) -> None:
        sequence = self.sequences[sequence_id]
        sequence.shaper = Shaper(sequence.rules, sequence.tokens, sequence.prompt_length)
        if sequence.rules.guide and self._compile:
            self.compiling[sequence_id] = self._compile(sequence.rules.guide)
        self._drafter.open(sequence)

    def _take_grammars(self) -> None:
        for id_ in [id_ for id_, grammar in self.compiling.items() if grammar.done()]:
            if self.compiling[id_].exception():
                log.warning("declined a sequence whose guide does not compile here")
                self.receive([Close(id_)])
                self._send([Decline(id_)])
            else:
                each, grammar = self.sequences[id_], self.compiling.pop(id_).result()
                each.shaper = Shaper(each.rules, each.tokens, each.prompt_length, grammar)


class Engine:
    """A drafting method, and the session that it works for while a verifier is connected."""

    def __init__(self, drafter: Drafter, hello: Hello, compile_guide: Compile | None) -> None:
        self.drafter, self.hello, self.compile_guide = drafter, hello, compile_guide
        self.session: Session | None = None
        self.observer = Observer()

    def new_session(
        self,
        target: Welcome,
        send: Callable[[list[DrafterEvent]], object],
        random: np.random.Generator,
    ) -> Session:
        return Session(self.drafter, target, send, random, self.compile_guide, self.observer)

    def switch_to(self, session: Session | None) -> None:
        if self.session:
            self.session.close()
        self.session = session

    def turn(self) -> float | None:
        """Returns how long to wait for news, as a ModelThread takes it."""
        if self.session and self.session.work():
            return 0
        return GRAMMAR_POLL if self.session and self.session.compiling else None
