"""The drafter's turn: follow the verdicts, draft the trees that are due, else catch up."""

from collections.abc import Callable, Iterable

import numpy as np

from drafter_svc.drafter import Drafter, Sequence
from draftwire.speculation import (
    Close,
    Decline,
    Draft,
    DrafterEvent,
    Open,
    Ready,
    Verdict,
    VerifierEvent,
    Welcome,
)
from draftwire.tree import Tree


class Session:
    """One stream's sequences. Does no I/O, and belongs to the model thread."""

    def __init__(
        self,
        drafter: Drafter,
        target: Welcome,
        send: Callable[[list[DrafterEvent]], object],
        random: np.random.Generator,
    ) -> None:
        self._drafter, self._target, self._send, self._random = drafter, target, send, random
        self.sequences: dict[int, Sequence] = {}

    def receive(self, events: Iterable[VerifierEvent]) -> None:
        for event in events:
            # An event may cross our decline of its sequence.
            known = self.sequences.get(event.sequence_id)
            match event:
                case Open(sequence_id, tokens, prompt_length, sampling):
                    [random] = self._random.spawn(1)
                    self.sequences[sequence_id] = Sequence(
                        list(tokens), prompt_length, sampling, random, self._target
                    )
                    self._drafter.open(self.sequences[sequence_id])
                case Verdict(_, step, path, tokens, node_budget) if known:
                    self._drafter.rollback(known, path)
                    known.tokens += [*(known.tree.tokens[node] for node in path), *tokens]
                    known.step, known.budget, known.tree = step, node_budget, Tree()
                case Close(sequence_id) if known:
                    self._drafter.close(self.sequences.pop(sequence_id))

    def close(self) -> None:
        self.receive([Close(sequence_id) for sequence_id in self.sequences])

    def work(self) -> bool:
        """Does one piece of work, if there is any. Trees come first, as they are awaited."""
        due = {id_: each for id_, each in self.sequences.items() if each.budget}
        chosen = due or {id_: each for id_, each in self.sequences.items() if not each.ready}
        if not chosen:
            return False
        declined = [id_ for id_, each in chosen.items() if not self._drafter.reserve(each)]
        self.receive(map(Close, declined))
        ids = {each: id_ for id_, each in chosen.items() if id_ in self.sequences}

        events: list[DrafterEvent] = [*map(Decline, declined)]
        if due:
            for sequence, tree in zip(ids, self._drafter.draft(list(ids)), strict=True):
                sequence.budget, sequence.tree = 0, tree
                events.append(Draft(ids[sequence], sequence.step, tree))
        else:
            for sequence in self._drafter.catch_up(list(ids)):
                sequence.ready = True
                events.append(Ready(ids[sequence]))
        if events:
            self._send(events)
        return True


class Engine:
    """A drafting method, and the session that it works for while a verifier is connected."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.session: Session | None = None

    def switch_to(self, session: Session | None) -> None:
        if self.session:
            self.session.close()
        self.session = session

    def turn(self) -> float | None:
        """Returns how long to wait for news, as ModelThread.run describes."""
        return 0 if self.session and self.session.work() else None
