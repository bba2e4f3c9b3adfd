"""One verifier's sequences on a drafter: following their verdicts, and working ahead of them."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.engine.checks import check
from drafter_svc.engine.watch import HeadWatch
from drafter_svc.methods.base import Drafter
from drafter_svc.tree.ahead import Ahead
from drafter_svc.tree.calibration import Calibration
from drafter_svc.tree.sequence import Phase, Sequence
from drafter_svc.work import Observer, Work
from draftwire.protocol.speculation import (
    Close,
    Decline,
    Draft,
    DrafterEvent,
    Features,
    Match,
    Mode,
    Open,
    Ready,
    Verdict,
    VerifierEvent,
    Welcome,
)
from draftwire.sampling.guide import Grammar, Guide
from draftwire.sampling.processors import LogitsProcessor
from draftwire.sampling.tree import ROOT, Tree

if TYPE_CHECKING:
    from draftwire.sampling.grammar.state import GrammarState

log = logging.getLogger(__name__)

Compile = Callable[[Guide | Grammar], "Future[GrammarState]"]
Send = Callable[[list[DrafterEvent]], object]

LEARNED_CANDIDATES = 4


class Session:
    """Does no I/O, and belongs to the model thread.

    Sessions share cached prefixes and remembered answers only if they have the same `scope`.
    """

    def __init__(
        self,
        drafter: Drafter,
        target: Welcome,
        send: Send,
        random: np.random.Generator,
        *,
        scope: str,
        has_room: Callable[[], bool],
        compile_guide: Compile | None,
        observer: Observer,
        watch: HeadWatch | None = None,
    ) -> None:
        self._drafter, self._target, self.send, self._random = drafter, target, send, random
        self._scope, self._has_room = scope, has_room
        self._compile, self._observer, self._watch = compile_guide, observer, watch
        self._to_trace: list[tuple[Work, str]] = []  # once the trees that are due have gone
        self.sequences: dict[int, Sequence] = {}
        self.compiling: dict[int, Future[GrammarState]] = {}  # no work is done on these yet
        self._calibration = Calibration()
        self._ahead: dict[int, Ahead | None] = {}  # None if the method could not

    def receive(self, events: Iterable[VerifierEvent]) -> None:
        """Raises ProtocolError at an event that breaks the rules, before acting on it."""
        for event in events:
            # An event may cross our decline of its sequence.
            known = self.sequences.get(event.sequence_id)
            check(event, known, self._drafter, self._target)
            match event:
                case Open() if self._has_room():
                    self._open(event)
                case Open(sequence_id):
                    self.send([Decline(sequence_id)])
                case Features(_, start, data) if known:
                    self._drafter.take_features(known, start, data)
                case Verdict() if known:
                    self._follow(known, event)
                case Close(sequence_id, traceparent, tokens) if known:
                    known.tokens += tokens
                    self._trace(known, traceparent)
                    self._drafter.close(self.sequences.pop(sequence_id))
                    self.compiling.pop(sequence_id, None)
                    self._ahead.pop(sequence_id, None)

    def close(self) -> None:
        self.receive([Close(sequence_id) for sequence_id in self.sequences])
        self.report_traces()

    def decline(self, sequence_id: int) -> None:
        self.receive([Close(sequence_id)])
        self.send([Decline(sequence_id)])

    def workable(self) -> dict[int, Sequence]:
        """The sequences that wait for no grammar."""
        self._take_grammars()
        return {id_: each for id_, each in self.sequences.items() if id_ not in self.compiling}

    def drafted(self, sequence_id: int, tree: Tree, work: Work) -> Draft:
        sequence = self.sequences[sequence_id]
        sequence.phase, sequence.tree, sequence.work = Phase.IDLE, tree, work
        return Draft(sequence_id, sequence.step, tree, seconds=work.end - work.start)

    def prefilled(self, sequence_id: int, work: Work, *, is_whole: bool) -> Ready | None:
        sequence = self.sequences[sequence_id]
        sequence.prefill_seconds += (work.end - work.start) / work.sequences
        sequence.work = replace(sequence.work or work, end=work.end)
        if not is_whole:
            return None
        sequence.phase = Phase.IDLE
        self._trace(sequence, "")
        return Ready(sequence_id, sequence.prefill_seconds)

    def work_ahead(self) -> bool:
        """Does one piece of that work, if there is any."""
        return any(self._advance(*each) for each in self.workable().items())

    def report_traces(self) -> None:
        while self._to_trace:
            self._observer.trace(*self._to_trace.pop())

    def _trace(self, sequence: Sequence, step_traceparent: str) -> None:
        """Hands its last work over, if the verifier keeps the span that this served."""
        work, sequence.work = sequence.work, None
        parent = sequence.traceparent if work and work.phase == "prefill" else step_traceparent
        if work and parent:
            self._to_trace.append((work, parent))

    def _advance(self, id_: int, sequence: Sequence) -> bool:
        if sequence.early_trees and id_ not in self._ahead:
            method = self._drafter.ahead(sequence)
            self._ahead[id_] = Ahead(sequence, method) if method else None
        ahead = self._ahead.get(id_)
        if not ahead or ahead.done:
            return False
        ahead.advance()
        if ahead.trees:
            trees = ahead.trees.items()
            self.send([Draft(id_, sequence.step + 1, tree, assumed) for assumed, tree in trees])
            self._observer.worked(Work("ahead", ahead.start, ahead.end))
        return True

    def _follow(self, sequence: Sequence, verdict: Verdict) -> None:
        committed = (*(sequence.tree.tokens[node] for node in verdict.path), *verdict.tokens)
        ahead, early = self._ahead.pop(verdict.sequence_id, None), None
        if ahead and verdict.node_budget >= sequence.budget:
            start, was_sent, early = time.perf_counter(), ahead.done, ahead.tree_for(committed)
            if early is not None and not was_sent:
                seconds = time.perf_counter() - start
                self.send([Draft(verdict.sequence_id, verdict.step, early, seconds=seconds)])
        if sequence.phase is not Phase.PREFILLING:
            self._trace(sequence, verdict.traceparent)
        if ahead and early is not None:
            sequence.work = Work("ahead", ahead.start, ahead.end)
        self._learn(sequence, verdict.path, committed)
        self._drafter.rollback(sequence, verdict.path)

        count = len(committed)
        below = sequence.candidates.items() if early is not None else ()
        sequence.candidates = {
            path[count:]: each for path, each in below if path[:count] == committed
        }
        sequence.tokens += committed
        sequence.step, sequence.tree = verdict.step, early or Tree()
        sequence.budget, sequence.prices = verdict.node_budget, verdict.prices
        sequence.early_trees = verdict.early_trees
        if verdict.node_budget and early is None:
            sequence.phase = Phase.DUE
        elif sequence.phase is Phase.DUE:
            sequence.phase = Phase.IDLE
        if _has_unused_match(sequence):
            self.send([Match(verdict.sequence_id)])

    def _learn(self, sequence: Sequence, path: tuple[int, ...], committed: tuple[int, ...]) -> None:
        if self._watch and committed and (first := sequence.candidates.get(())):
            self._watch.note(first, sequence.rules, committed[0])
        children = sequence.tree.children()
        for depth, node in enumerate((ROOT, *path)):
            if candidates := sequence.candidates.get(committed[:depth]):
                # A chosen token is right or wrong even if it was not sent. A drawn one is neither.
                count = len(children[node]) if candidates.drawn_from else LEARNED_CANDIDATES
                self._calibration.learn(
                    candidates, sequence.rules.sampling, count, committed[depth]
                )

    def _open(self, event: Open) -> None:
        [random] = self._random.spawn(1)
        self.sequences[event.sequence_id] = sequence = Sequence(
            list(event.tokens),
            event.prompt_length,
            event.rules,
            repr((self._scope, event.cache_salt)),
            random,
            self._target,
            self._calibration,
            event.mode,
            event.prediction,
            traceparent=event.traceparent,
        )
        sequence.processor = LogitsProcessor(
            sequence.rules, sequence.tokens, sequence.prompt_length
        )
        if sequence.rules.guide and self._compile:
            self.compiling[event.sequence_id] = self._compile(sequence.rules.guide)
        self._drafter.open(sequence)

    def _take_grammars(self) -> None:
        for id_ in [id_ for id_, grammar in self.compiling.items() if grammar.done()]:
            if self.compiling[id_].exception():
                log.warning("declined a sequence whose guide does not compile here")
                self.decline(id_)
            else:
                each, grammar = self.sequences[id_], self.compiling.pop(id_).result()
                each.processor = LogitsProcessor(
                    each.rules, each.tokens, each.prompt_length, grammar
                )


def _has_unused_match(sequence: Sequence) -> bool:
    is_spare = sequence.mode is Mode.LOOKUP and sequence.phase is Phase.IDLE and not sequence.budget
    return is_spare and sequence.lookup is not None and sequence.lookup.is_sure()
