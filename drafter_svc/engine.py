"""The drafter's turn: follow the verdicts, draft the trees that are due, else catch up."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from drafter_svc.drafter import Drafter, Sequence
from draftwire.guide import Guide
from draftwire.shaping import Shaper
from draftwire.speculation import (
    Close,
    Decline,
    Draft,
    DrafterEvent,
    Features,
    Open,
    Ready,
    Verdict,
    VerifierEvent,
    Welcome,
)
from draftwire.tree import Tree

if TYPE_CHECKING:
    from draftwire.grammar.state import GrammarState

log = logging.getLogger(__name__)

Compile = Callable[[Guide], "Future[GrammarState]"]

GRAMMAR_POLL = 0.005  # seconds


class Session:
    """One stream's sequences. Does no I/O, and belongs to the model thread."""

    def __init__(
        self,
        drafter: Drafter,
        target: Welcome,
        send: Callable[[list[DrafterEvent]], object],
        random: np.random.Generator,
        compile_guide: Compile | None = None,
    ) -> None:
        self._drafter, self._target, self._send, self._random = drafter, target, send, random
        self._compile = compile_guide
        self.sequences: dict[int, Sequence] = {}
        self.compiling: dict[int, Future[GrammarState]] = {}  # no work is done on these yet

    def receive(self, events: Iterable[VerifierEvent]) -> None:
        for event in events:
            # An event may cross our decline of its sequence.
            known = self.sequences.get(event.sequence_id)
            match event:
                case Open(sequence_id, tokens, prompt_length, rules, cache_salt):
                    [random] = self._random.spawn(1)
                    self.sequences[sequence_id] = Sequence(
                        list(tokens), prompt_length, rules, cache_salt, random, self._target
                    )
                    self._open(sequence_id)
                case Features(_, start, data) if known:
                    self._drafter.take_features(known, start, data)
                case Verdict(_, step, path, tokens, node_budget) if known:
                    self._drafter.rollback(known, path)
                    known.tokens += [*(known.tree.tokens[node] for node in path), *tokens]
                    known.step, known.budget, known.tree = step, node_budget, Tree()
                case Close(sequence_id) if known:
                    self._drafter.close(self.sequences.pop(sequence_id))
                    self.compiling.pop(sequence_id, None)

    def close(self) -> None:
        self.receive([Close(sequence_id) for sequence_id in self.sequences])

    def work(self) -> bool:
        """Does one piece of work, if there is any. Trees come first, as they are awaited."""
        self._take_grammars()
        opened = {id_: each for id_, each in self.sequences.items() if id_ not in self.compiling}
        due = {id_: each for id_, each in opened.items() if each.budget}
        chosen = due or {
            id_: each
            for id_, each in opened.items()
            if not each.ready and self._drafter.can_catch_up(each)
        }
        if not chosen:
            return False
        declined = [id_ for id_, each in chosen.items() if not self._drafter.reserve(each)]
        self.receive(map(Close, declined))
        ids = {each: id_ for id_, each in chosen.items() if id_ in self.sequences}

        events: list[DrafterEvent] = [*map(Decline, declined)]
        if due:
            for sequence, tree in zip(ids, self._drafter.draft(list(ids)), strict=True):
                sequence.budget, sequence.tree, sequence.ready = 0, tree, True
                events.append(Draft(ids[sequence], sequence.step, tree))
        else:
            for sequence in self._drafter.catch_up(list(ids)):
                sequence.ready = True
                events.append(Ready(ids[sequence]))
        if events:
            self._send(events)
        return True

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

    def __init__(self, drafter: Drafter, compile_guide: Compile | None) -> None:
        self.drafter, self.compile_guide = drafter, compile_guide
        self.session: Session | None = None

    def switch_to(self, session: Session | None) -> None:
        if self.session:
            self.session.close()
        self.session = session

    def turn(self) -> float | None:
        """Returns how long to wait for news, as ModelThread.run describes."""
        if self.session and self.session.work():
            return 0
        return GRAMMAR_POLL if self.session and self.session.compiling else None
