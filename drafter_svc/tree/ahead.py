"""Drafts the next tree for the likeliest verdicts, while the verifier still checks the last."""

import time
from collections.abc import Iterator
from heapq import nlargest

from drafter_svc.tree.expansion import CandidateSource, expand_levels, find_candidates, new_builder
from drafter_svc.tree.sequence import Sequence
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import Tree

LEAST_CHANCE = 0.02


class Ahead:
    """A verdict is known by the tokens that it commits: a path, and one that is no child of it."""

    def __init__(self, sequence: Sequence, method: CandidateSource) -> None:
        self._assumed: list[Path] = []
        self.trees: dict[Path, Tree] = {}
        self.done = False
        self.start = self.end = time.perf_counter()
        self._work = self._run(sequence, method)

    def advance(self) -> None:
        """Does one pass at most, so that a verdict that was not foreseen waits little."""
        self.done = next(self._work, True) or False
        self.end = time.perf_counter()

    def tree_for(self, verdict: Path) -> Tree | None:
        """Finishes the trees if one is for this verdict. To drop it would favour quick trees."""
        while verdict in self._assumed and not self.done:
            self.advance()
        return self.trees.get(verdict)

    def _run(self, sequence: Sequence, method: CandidateSource) -> Iterator[None]:
        tree, ends = sequence.tree, sequence.rules.end_tokens
        scores = dict(zip(tree.token_paths(), (1.0, *tree.scores), strict=True))
        going_on = [path for path in scores if ends.isdisjoint(path)]
        if leaves := [(sequence, path) for path in going_on if path not in sequence.candidates]:
            find_candidates(method, leaves)
            yield
        chances = {
            (*path, token): scores[path] * chance
            for path in going_on
            for candidates in [sequence.candidates[path]]
            for token, chance in (
                candidates.drawn_from
                or dict(zip(candidates.tokens, candidates.chances, strict=True))
            ).items()
            if token not in ends and (*path, token) not in scores
        }
        likeliest = nlargest(sequence.early_trees, chances, chances.__getitem__)
        self._assumed = [each for each in likeliest if chances[each] >= LEAST_CHANCE]
        builders = {
            (sequence, each): new_builder(method.limits, sequence, each) for each in self._assumed
        }
        yield from expand_levels(method, builders)
        self.trees = {assumed: each.tree() for (_, assumed), each in builders.items()}
