"""One sequence's candidates from all of lookup's sources together."""

from enum import Enum, auto
from heapq import nlargest

from drafter_svc.lookup.automaton import Automaton
from drafter_svc.lookup.evidence import chance
from drafter_svc.lookup.memory import Memory
from drafter_svc.settings import LookupSettings
from draftwire.sampling.prediction import Prediction
from draftwire.sampling.processors import Path

PREDICTION_WEIGHT = 2  # a match there is as good as one twice as long elsewhere
SURE, SURE_TOKENS = 0.9, 3  # with this chance for each of so many, a draft model would add little


class Source(Enum):
    PREDICTION = auto()
    SEQUENCE = auto()
    MEMORY = auto()


class Index:
    """`tokens` is the sequence's own list, which only grows. Memory is shared within `scope`."""

    def __init__(
        self,
        settings: LookupSettings,
        tokens: list[int],
        prediction: Prediction | None,
        memory: Memory | None,
        scope: str,
    ) -> None:
        self._tokens, self._longest = tokens, settings.max_match
        self._automaton, self._prediction = Automaton(settings), prediction
        self._memory, self._owner = memory, memory.owner(scope) if memory else 0
        self._opened_at = len(tokens)

    @property
    def unindexed(self) -> int:
        return len(self._tokens) - len(self._automaton)

    def extend(self, count: int) -> None:
        start = len(self._automaton)
        self._automaton.extend(self._tokens[start : start + count])

    def candidates(self, path: Path, count: int) -> tuple[Source, dict[int, float]]:
        """The likeliest tokens after `path` with their chances, and where the first is from."""
        self.extend(self.unindexed)
        found = {Source.SEQUENCE: self._automaton.candidates(path, count)}
        if self._memory:
            end = [*self._tokens[-self._longest :], *path]
            found[Source.MEMORY] = self._memory.candidates(self._owner, end, count)
        if predicted := self._prediction and self._prediction.next_token(path):
            token, strength = predicted
            found[Source.PREDICTION] = {token: chance(1, 1, PREDICTION_WEIGHT * strength)}
        source = max(found, key=lambda each: max(found[each].values(), default=0))
        return source, _merged([*found.values()], count)

    def is_sure(self) -> bool:
        """Of the next few tokens. The end of a common word is sure too, but nothing after it."""
        path: Path = ()
        while len(path) < SURE_TOKENS:
            _, chances = self.candidates(path, 1)
            if max(chances.values(), default=0) < SURE:
                return False
            path += tuple(chances)
        return True

    def remember(self) -> None:
        """Adds what was answered since it was opened to the memory."""
        if self._memory:
            self._memory.add(self._owner, self._tokens, self._opened_at)


def _merged(sources: list[dict[int, float]], count: int) -> dict[int, float]:
    """A token's odds are the best that any source gives it, so a surer source outweighs a rival."""
    if len(sources := [*filter(None, sources)]) < 2:
        return sources[0] if sources else {}
    odds: dict[int, float] = {}
    for chances in sources:
        unseen = 1 - sum(chances.values())
        for token, each in chances.items():
            odds[token] = max(odds.get(token, 0), each / unseen)
    total = 1 + sum(odds.values())
    return {token: odds[token] / total for token in nlargest(count, odds, odds.__getitem__)}
