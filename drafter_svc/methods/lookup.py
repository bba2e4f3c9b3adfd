"""`suffix` and `ngram`: drafts from where a sequence repeats itself. They need no model."""

from drafter_svc.methods.base import Drafter
from drafter_svc.settings import LookupSettings, TreeLimits
from drafter_svc.tree.automaton import Automaton
from drafter_svc.tree.builder import Candidates
from drafter_svc.tree.expansion import CandidateSource, expand_trees
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.cache.prefill import share_chunk
from draftwire.sampling.tree import Tree
from draftwire.serving.hardware import own_cores

CHUNK = 4096  # tokens that are indexed between two looks at the trees that are due
LONG_MATCH = 8  # from here on, a draft model would add little
MOST_SKIPPED = 64  # tokens, which the draft model must then take in one pass


class LookupDrafter(Drafter):
    max_context = 2**31 - 1
    levels_are_free = True

    def __init__(self, settings: LookupSettings, limits: TreeLimits) -> None:
        self.settings, self.limits, self.hardware = settings, limits, own_cores()

    def open(self, sequence: Sequence) -> None:
        sequence.lookup = Automaton(self.settings)

    def reserve(self, sequence: Sequence) -> bool:
        return True

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence, count, _ in share_chunk(sequences, _unindexed, CHUNK):
            index = _index(sequence)
            index.extend(sequence.tokens[len(index) : len(index) + count])
        return [each for each in sequences if not _unindexed(each)]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return expand_trees(self, sequences)

    def ahead(self, sequence: Sequence) -> CandidateSource:
        return self

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """The automaton holds only committed tokens."""

    def close(self, sequence: Sequence) -> None:
        sequence.lookup = None

    def candidates(self, parents: list[Parent]) -> list[Candidates]:
        found = (
            _current(each).candidates(path, self.limits.max_children) for each, path in parents
        )
        return [Candidates([*chances], [*chances.values()], by_lookup=True) for chances in found]


class WithLookup(Drafter):
    """A neural method whose trees also get lookup's candidates. A long match skips it.

    The method itself finds those candidates in `Sequence.lookup`.
    """

    def __init__(self, model: Drafter, lookup: LookupDrafter) -> None:
        self.model, self._lookup = model, lookup
        self.tokenizer, self.tokenizer_fingerprint = model.tokenizer, model.tokenizer_fingerprint
        self.max_context, self.features = model.max_context, model.features
        self.hardware = model.hardware
        self._drafted_at: dict[Sequence, int] = {}  # its length when the model last ran

    def held_pages(self) -> int:
        return self.model.held_pages()

    def open(self, sequence: Sequence) -> None:
        self._drafted_at[sequence] = len(sequence.tokens)
        self._lookup.open(sequence)
        self.model.open(sequence)

    def take_features(self, sequence: Sequence, start: int, data: bytes) -> None:
        self.model.take_features(sequence, start, data)

    def can_prefill(self, sequence: Sequence) -> bool:
        return self.model.can_prefill(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        return self.model.reserve(sequence)

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        indexed = self._lookup.prefill(sequences)
        return [each for each in self.model.prefill(sequences) if each in indexed]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        methods, trees = (
            {each: self._method_for(each) for each in sequences},
            dict[Sequence, Tree](),
        )
        for method in (self.model, self._lookup):
            own = [each for each in sequences if methods[each] is method]
            trees |= dict(zip(own, method.draft(own), strict=True))
        return [trees[each] for each in sequences]

    def ahead(self, sequence: Sequence) -> CandidateSource | None:
        return self._method_for(sequence).ahead(sequence)

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        self.model.rollback(sequence, path)

    def close(self, sequence: Sequence) -> None:
        del self._drafted_at[sequence]
        self._lookup.close(sequence)
        self.model.close(sequence)

    def _method_for(self, sequence: Sequence) -> Drafter:
        """Decided from committed tokens alone, and so before any draw."""
        skipped = len(sequence.tokens) - self._drafted_at[sequence]
        long = max(LONG_MATCH, self._lookup.settings.min_match)
        if _current(sequence).match().length >= long and skipped <= MOST_SKIPPED:
            return self._lookup
        self._drafted_at[sequence] += skipped
        return self.model


def _index(sequence: Sequence) -> Automaton:
    assert sequence.lookup is not None, "not open"
    return sequence.lookup


def _unindexed(sequence: Sequence) -> int:
    return len(sequence.tokens) - len(_index(sequence))


def _current(sequence: Sequence) -> Automaton:
    index = _index(sequence)
    index.extend(sequence.tokens[len(index) :])
    return index
