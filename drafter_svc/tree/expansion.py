"""Grows many trees together, with one round of guesses for each level."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from drafter_svc.settings import TreeLimits
from drafter_svc.tree.builder import Guesses, TreeBuilder
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import Tree

if TYPE_CHECKING:
    from drafter_svc.methods.base import Sequence

Parent = tuple["Sequence", Path]  # a node, by the tokens that lead to it

FIXED_PASS_PRICE = 1.4  # times --min-score, for a drafter that gets no prices


@dataclass(frozen=True)
class Growth:
    """How one method grows trees. `guess` gets each sequence's parents side by side."""

    limits: TreeLimits
    guess: Callable[[list[Parent]], list[Guesses]]
    free: bool = False  # whether a level takes no pass of a model

    def trees(self, sequences: list["Sequence"]) -> list[Tree]:
        builders: dict[Parent, TreeBuilder] = {
            (each, ()): self.builder(each, ()) for each in sequences
        }
        for _ in self.levels(builders):
            pass
        return [each.tree() for each in builders.values()]

    def builder(self, sequence: "Sequence", root: Path) -> TreeBuilder:
        least, budget = self.limits.min_score, sequence.budget
        if sequence.prices:
            prices = [max(least, price) for price in sequence.prices.nodes[:budget]]
        else:
            prices = [0, *[least] * (budget - 1)]  # the first node's pass has been paid for
        return TreeBuilder(self.limits, prices, root)

    def levels(self, builders: dict[Parent, TreeBuilder]) -> Iterator[None]:
        """Pauses after each level but the last."""
        # Fixed now, since the time that a pass takes says something about the tokens drawn before.
        pass_prices = {sequence: self._pass_price(sequence) for sequence, _ in builders}
        level = [(sequence, each, each.root) for (sequence, _), each in builders.items()]
        while level:
            guessed = self.noted([(sequence, node.path) for sequence, _, node in level])
            for (sequence, builder, node), guesses in zip(level, guessed, strict=True):
                builder.expand(node, self._calibrated(sequence, guesses))
            level = [
                (sequence, builder, node)
                for sequence, builder in dict.fromkeys(each[:2] for each in level)
                for node in builder.next_level(pass_prices[sequence])
                if node.path[-1] not in sequence.rules.end_tokens
            ]
            if level:
                yield

    def noted(self, parents: list[Parent]) -> list[Guesses]:
        """Guesses, and keeps them for the verdict."""
        start, guessed = time.perf_counter(), self.guess(parents)
        for (sequence, path), guesses in zip(parents, guessed, strict=True):
            sequence.guessed[path] = guesses
        if not self.free:
            sharers = len({sequence for sequence, _ in parents})
            parents[0][0].calibration.time_pass((time.perf_counter() - start) / sharers)
        return guessed

    def _calibrated(self, sequence: "Sequence", guesses: Guesses) -> Guesses:
        if not sequence.prices:
            return guesses
        sampling, count = sequence.rules.sampling, self.limits.max_children
        return replace(guesses, chances=sequence.calibration.chances(guesses, sampling, count))

    def _pass_price(self, sequence: "Sequence") -> float:
        if self.free:
            return 0
        if sequence.prices:
            return sequence.prices.second * sequence.calibration.pass_seconds
        return FIXED_PASS_PRICE * self.limits.min_score
