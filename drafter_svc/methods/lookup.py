"""`suffix` and `ngram`: drafts from repeats and predictions. They need no model."""

from typing import Any

from drafter_svc.lookup.index import Index
from drafter_svc.lookup.memory import Memory
from drafter_svc.methods.base import Drafter
from drafter_svc.settings import LookupSettings, TreeLimits
from drafter_svc.tree.builder import Candidates
from drafter_svc.tree.expansion import CandidateSource, expand_trees
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.cache.prefill import share_chunk
from draftwire.protocol.speculation import Mode
from draftwire.sampling.prediction import Prediction
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import Tree
from draftwire.serving.hardware import own_cores

CHUNK = 4096  # tokens that are indexed between two looks at the trees that are due
RETRACED = 64  # tokens of an answer in progress, which find its place in a prediction
MOST_SKIPPED = 64  # tokens, which the draft model must then take in one pass


class LookupDrafter(Drafter):
    max_context = 2**31 - 1
    modes = (Mode.LOOKUP,)
    levels_are_free = True

    def __init__(self, settings: LookupSettings, limits: TreeLimits, *, remembers: bool) -> None:
        self.settings, self.limits, self.hardware = settings, limits, own_cores()
        self._memory = Memory(settings) if remembers else None

    def open(self, sequence: Sequence) -> None:
        tokens, target, prediction = sequence.tokens, sequence.target, None
        if sequence.prediction:
            start = max(sequence.prompt_length, len(tokens) - RETRACED)
            prediction = Prediction(sequence.prediction, tokens, start)
        # A verifier may come back at the same address with another model.
        scope = repr((sequence.cache_salt, target.model, target.vocab_size))
        memory = self._memory if target.prefix_cache else None
        sequence.lookup = Index(self.settings, tokens, prediction, memory, scope)

    def reserve(self, sequence: Sequence) -> bool:
        return True

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        shares = [*share_chunk(sequences, lambda each: _index(each).unindexed, CHUNK)]
        for sequence, count, _ in shares:
            _index(sequence).extend(count)
        return [sequence for sequence, _, is_whole in shares if is_whole]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return expand_trees(self, sequences)

    def ahead(self, sequence: Sequence) -> CandidateSource:
        return self

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """The index holds only committed tokens."""

    def close(self, sequence: Sequence) -> None:
        _index(sequence).remember()
        sequence.lookup = None

    def candidates(self, parents: list[Parent]) -> list[Candidates]:
        return [self.candidates_at(*each) for each in parents]

    def candidates_at(self, sequence: Sequence, path: Path) -> Candidates:
        source, chances = _index(sequence).candidates(path, self.limits.max_children)
        return Candidates([*chances], [*chances.values()], source=source)


class WithLookup(Drafter):
    """A neural method whose trees also get lookup's candidates, and which a sure match skips.

    The method itself finds those candidates in `Sequence.lookup`. It never sees a sequence that
    was opened for lookup alone.
    """

    modes = Mode.MODEL, Mode.LOOKUP

    def __init__(self, model: Drafter, lookup: LookupDrafter) -> None:
        self.model, self._lookup = model, lookup
        self.tokenizer, self.tokenizer_fingerprint = model.tokenizer, model.tokenizer_fingerprint
        self.max_context, self.features, self.kv = model.max_context, model.features, model.kv
        self.hardware, self.cache_tokens = model.hardware, model.cache_tokens
        # For each of the model's sequences, its length when the model last ran.
        self._drafted_at: dict[Sequence, int] = {}

    def held_pages(self) -> int:
        return self.model.held_pages()

    def open(self, sequence: Sequence) -> None:
        self._lookup.open(sequence)
        if sequence.mode is Mode.MODEL:
            self._drafted_at[sequence] = len(sequence.tokens)
            self.model.open(sequence)

    def take_features(self, sequence: Sequence, start: int, data: Any) -> None:
        self.model.take_features(sequence, start, data)

    def can_prefill(self, sequence: Sequence) -> bool:
        return sequence.mode is Mode.LOOKUP or self.model.can_prefill(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        return sequence.mode is Mode.LOOKUP or self.model.reserve(sequence)

    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        indexed = self._lookup.prefill(sequences)
        ready = self.model.prefill([each for each in sequences if each.mode is Mode.MODEL])
        return [each for each in indexed if each.mode is Mode.LOOKUP or each in ready]

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        methods = {each: self._method_for(each) for each in sequences}
        trees: dict[Sequence, Tree] = {}
        for method in (self.model, self._lookup):
            own = [each for each in sequences if methods[each] is method]
            trees |= dict(zip(own, method.draft(own), strict=True))
        return [trees[each] for each in sequences]

    def ahead(self, sequence: Sequence) -> CandidateSource | None:
        return self._method_for(sequence).ahead(sequence)

    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        if sequence.mode is Mode.MODEL:
            self.model.rollback(sequence, path)

    def close(self, sequence: Sequence) -> None:
        self._lookup.close(sequence)
        if sequence.mode is Mode.MODEL:
            del self._drafted_at[sequence]
            self.model.close(sequence)

    def _method_for(self, sequence: Sequence) -> Drafter:
        """Decided from committed tokens alone, and so before any draw."""
        if sequence.mode is Mode.LOOKUP:
            return self._lookup
        skipped = len(sequence.tokens) - self._drafted_at[sequence]
        if skipped <= MOST_SKIPPED and _index(sequence).is_sure():
            return self._lookup
        self._drafted_at[sequence] += skipped
        return self.model


def _index(sequence: Sequence) -> Index:
    assert sequence.lookup is not None, "not open"
    return sequence.lookup
