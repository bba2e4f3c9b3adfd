"""Builds one tree level by level: deep where the draft is confident, and wide where it is not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from drafter_svc.lookup.index import Source
from drafter_svc.settings import TreeLimits
from draftwire.sampling.processors import Path
from draftwire.sampling.tree import ROOT, Proposal, Tree

LIKELY_CHILD = 0.8  # the share of a node's score that any draft's best child may be hoped to keep
ROW_SHARE = 0.25  # what one more node adds to the price of a pass that runs anyway


class Hint(NamedTuple):
    """Lookup's best token, beside a model's distribution."""

    source: Source
    token: int
    chance: float  # by lookup
    draft_prob: float  # by the model
    is_disputed: bool  # the model prefers another


class Candidates(NamedTuple):
    """The children that one parent may have, in the order they were drawn or chosen.

    `chances[k]` estimates that child k is accepted, given that its parent is. For drawn children
    it must have been fixed before the draw.
    """

    tokens: list[int]
    chances: list[float]
    drawn_from: dict[int, float] | None = None
    source: Source | None = None  # None for a model's
    hint: Hint | None = None


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    path: Path  # the tokens from the last committed one down to this node
    score: float
    drawn_from: dict[int, float] | None = None
    children: list["Node"] = field(default_factory=list)


class TreeBuilder:
    """Keeps the best-scoring nodes that the limits allow, the k-th if it reaches `prices[k]`.

    No node outranks its parent or an earlier sibling, and prices never fall. So whether a node is
    kept depends only on nodes whose scores say nothing about its token, which keeps rejection
    sampling exact. The same must hold for every choice of what to expand.
    """

    def __init__(
        self, limits: TreeLimits, prices: Sequence[float], root: Path = (), hit_rate: float = 0
    ) -> None:
        """`hit_rate` is how often the draft's best child has been right."""
        self._limits, self._prices, self._hope = limits, prices, max(LIKELY_CHILD, hit_rate)
        self._best: list[Node] = []  # by falling score, and in draw order among equals
        self._unranked: list[Node] = []
        self._depth = 0
        self.root = Node(None, root, score=1.0)

    def expand(self, parent: Node, candidates: Candidates) -> None:
        parent.drawn_from, score = candidates.drawn_from, parent.score
        most, best, prices = self._limits.max_children, self._best, self._prices
        least = best[-1].score if best and len(best) == len(prices) else 0
        for token, chance in zip(candidates.tokens[:most], candidates.chances, strict=False):
            if (score := min(score, parent.score * chance)) < least:
                break
            parent.children.append(Node(parent, (*parent.path, token), score))
        self._unranked += parent.children

    def next_level(self, pass_price: float) -> list[Node]:
        """The nodes to expand next, if any. The best of them must repay a pass."""
        self._rank()
        self._depth += 1
        if self._depth >= self._limits.max_depth:
            return []
        level: list[Node] = []
        # A child ranks after its parent.
        for node, price in zip(self._best, self._prices[1:], strict=False):
            if len(node.path) - len(self.root.path) == self._depth:
                hope = self._hope * node.score if pass_price else node.score
                if hope < price + pass_price * (ROW_SHARE if level else 1):
                    break
                level.append(node)
        return level

    def tree(self) -> Tree:
        self._rank()
        nodes = self._depth_first()
        index: dict[Node | None, int] = {n: i for i, n in enumerate([self.root, *nodes], ROOT)}
        parents = dict.fromkeys(node.parent for node in nodes)
        return Tree(
            tuple(index[node.parent] for node in nodes),
            tuple(node.path[-1] for node in nodes),
            tuple(node.score for node in nodes),
            tuple(
                Proposal(index[parent], tuple(parent.drawn_from), tuple(parent.drawn_from.values()))
                for parent in parents
                if parent and parent.drawn_from
            ),
        )

    def _rank(self) -> None:
        if self._unranked:
            ranked = sorted(self._best + self._unranked, key=attrgetter("score"), reverse=True)
            priced = zip(ranked, self._prices, strict=False)
            self._best, self._unranked = [n for n, price in priced if n.score >= price], []

    def _depth_first(self) -> list[Node]:
        """The kept nodes, in an order that leaves the likeliest path's KV in place."""
        kept, order, stack = set(self._best), [], [self.root]
        while stack:
            order.append(stack.pop())
            stack += [child for child in reversed(order[-1].children) if child in kept]
        return order[1:]
