"""`suffix` and `ngram`: guesses that a sequence repeats itself. They need no model."""

from dataclasses import dataclass

from drafter_svc.automaton import Automaton
from drafter_svc.drafter import Drafter, Sequence
from drafter_svc.growth import Guesses, TreeBuilder
from drafter_svc.settings import LookupSettings, TreeLimits
from draftwire.tree import Tree

CHUNK = 4096  # tokens that are indexed between two looks at the trees that are due
LONG_MATCH = 8  # from here on, a draft model would add little
MOST_SKIPPED = 64  # tokens, which the draft model must then take in one pass


class LookupDrafter(Drafter):
    max_context = 2**31 - 1

    def __init__(self, settings: LookupSettings, limits: TreeLimits) -> None:
        self.settings, self._limits = settings, limits

    def open(self, sequence: Sequence) -> None:
        sequence.lookup = Automaton(self.settings)

    def reserve(self, sequence: Sequence) -> bool:
        return True

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        room = CHUNK
        for sequence in sequences:
            index = _index(sequence)
            index.extend(chunk := sequence.tokens[len(index) : len(index) + room])
            room -= len(chunk)
        return [each for each in sequences if len(_index(each)) == len(each.tokens)]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return [self._tree(each) for each in sequences]

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """The automaton holds only committed tokens."""

    def close(self, sequence: Sequence) -> None:
        sequence.lookup = None

    def _tree(self, sequence: Sequence) -> Tree:
        index, builder = _current(sequence), TreeBuilder(self._limits, sequence.budget)
        level = [builder.root]
        while level:
            for node in level:
                chances = index.guesses(node.path, self._limits.max_children)
                builder.expand(node, Guesses([*chances], [*chances.values()]))
            level = builder.next_level(free=True)
        return builder.tree()


@dataclass
class _Turns:
    drafted_at: int  # the sequence's length when the model last ran
    by_model: bool = False  # whose the last tree was


class WithLookup(Drafter):
    """A neural method whose trees also get lookup's guesses, and which rests during a long match.

    The method itself finds those guesses in `Sequence.lookup`.
    """

    def __init__(self, model: Drafter, lookup: LookupDrafter) -> None:
        self.model, self._lookup = model, lookup
        self.tokenizer, self.tokenizer_fingerprint = model.tokenizer, model.tokenizer_fingerprint
        self.max_context, self.features = model.max_context, model.features
        self._turns: dict[Sequence, _Turns] = {}

    def open(self, sequence: Sequence) -> None:
        self._turns[sequence] = _Turns(len(sequence.tokens))
        self._lookup.open(sequence)
        self.model.open(sequence)

    def take_features(self, sequence: Sequence, start: int, data: bytes) -> None:
        self.model.take_features(sequence, start, data)

    def can_catch_up(self, sequence: Sequence) -> bool:
        return self.model.can_catch_up(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        return self.model.reserve(sequence)

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        indexed = self._lookup.catch_up(sequences)
        return [each for each in self.model.catch_up(sequences) if each in indexed]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        for sequence in sequences:
            turns, length = self._turns[sequence], len(sequence.tokens)
            # Decided from committed tokens alone, and so before any draw.
            is_long = _current(sequence).match().length >= max(
                LONG_MATCH, self._lookup.settings.min_match
            )
            turns.by_model = not is_long or length - turns.drafted_at > MOST_SKIPPED
            turns.drafted_at = length if turns.by_model else turns.drafted_at
        trees: dict[Sequence, Tree] = {}
        for method in (self.model, self._lookup):
            own = [s for s in sequences if self._turns[s].by_model == (method is self.model)]
            trees |= zip(own, method.draft(own), strict=True)
        return [trees[each] for each in sequences]

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        self.model.rollback(sequence, path if self._turns[sequence].by_model else ())

    def close(self, sequence: Sequence) -> None:
        del self._turns[sequence]
        self._lookup.close(sequence)
        self.model.close(sequence)


def _index(sequence: Sequence) -> Automaton:
    assert sequence.lookup is not None, "not open"
    return sequence.lookup


def _current(sequence: Sequence) -> Automaton:
    index = _index(sequence)
    index.extend(sequence.tokens[len(index) :])
    return index
