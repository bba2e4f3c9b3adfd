"""Expands many trees together, level by level, asking the method once for each level."""

import time
from collections.abc import Iterator
from typing import Protocol

from drafter_svc.settings import TreeLimits
from drafter_svc.tree.builder import Candidates, TreeBuilder
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import Tree

FIXED_PASS_PRICE = 1.4  # times --min-score, for a drafter that gets no prices


class CandidateSource(Protocol):
    """What tree expansion needs of a drafting method."""

    limits: TreeLimits
    levels_are_free: bool  # whether a level takes no pass of a model

    def candidates(self, parents: list[Parent]) -> list[Candidates]:
        """The children that each parent may have. A sequence's parents come side by side."""


def expand_trees(method: CandidateSource, sequences: list[Sequence]) -> list[Tree]:
    builders: dict[Parent, TreeBuilder] = {
        (each, ()): new_builder(method.limits, each, ()) for each in sequences
    }
    for _ in expand_levels(method, builders):
        pass
    return [each.tree() for each in builders.values()]


def expand_levels(method: CandidateSource, builders: dict[Parent, TreeBuilder]) -> Iterator[None]:
    """Pauses after each level but the last."""
    # Fixed now, since the time that a pass takes says something about the tokens drawn before.
    pass_prices = {sequence: _pass_price(method, sequence) for sequence, _ in builders}
    level = [(sequence, each, each.root) for (sequence, _), each in builders.items()]
    while level:
        found = find_candidates(method, [(sequence, node.path) for sequence, _, node in level])
        for (sequence, builder, node), candidates in zip(level, found, strict=True):
            builder.expand(node, _calibrated(method.limits, sequence, candidates))
        level = [
            (sequence, builder, node)
            for sequence, builder in dict.fromkeys(each[:2] for each in level)
            for node in builder.next_level(pass_prices[sequence])
            if node.path[-1] not in sequence.rules.end_tokens
        ]
        if level:
            yield


def new_builder(limits: TreeLimits, sequence: Sequence, root: Path) -> TreeBuilder:
    least, budget = limits.min_score, sequence.budget
    if sequence.prices:
        prices = [max(least, price) for price in sequence.prices.nodes[:budget]]
        return TreeBuilder(limits, prices, root, sequence.calibration.hit_rate)
    # The first node's pass has been paid for.
    return TreeBuilder(limits, [0, *[least] * (budget - 1)], root)


def find_candidates(method: CandidateSource, parents: list[Parent]) -> list[Candidates]:
    """Also keeps them, to learn from the verdict how good they were."""
    start, found = time.perf_counter(), method.candidates(parents)
    for (sequence, path), candidates in zip(parents, found, strict=True):
        sequence.candidates[path] = candidates
    if not method.levels_are_free:
        sharers = len({sequence for sequence, _ in parents})
        parents[0][0].calibration.time_pass((time.perf_counter() - start) / sharers)
    return found


def _calibrated(limits: TreeLimits, sequence: Sequence, candidates: Candidates) -> Candidates:
    if not sequence.prices:
        return candidates
    chances = sequence.calibration.chances(candidates, sequence.rules.sampling, limits.max_children)
    return candidates._replace(chances=chances)


def _pass_price(method: CandidateSource, sequence: Sequence) -> float:
    if method.levels_are_free:
        return 0
    if sequence.prices:
        return sequence.prices.second * sequence.calibration.pass_seconds
    return FIXED_PASS_PRICE * method.limits.min_score
