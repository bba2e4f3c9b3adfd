"""Grows a tree level by level: deep where the draft is confident, and wide where it is not."""

from dataclasses import dataclass, field

from drafter_svc.settings import TreeLimits
from draftwire.tree import ROOT, Proposal, Tree

# Expanding a node takes a pass of the draft, so it must score this many times --min-score.
EXPANSION_FACTOR = 3


@dataclass(frozen=True)
class Guesses:
    """The children that one parent may have, in the order they were drawn or chosen.

    `chances[k]` estimates that child k is accepted, given that its parent is. For drawn children
    it must have been fixed before the draw.
    """

    tokens: list[int]
    chances: list[float]
    drawn_from: dict[int, float] | None = None


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    token: int
    score: float
    depth: int
    drawn_from: dict[int, float] | None = None
    children: list["Node"] = field(default_factory=list)

    @property
    def path(self) -> tuple[int, ...]:
        """The tokens from the root's child down to this node."""
        return (*self.parent.path, self.token) if self.parent else ()


class TreeBuilder:
    """Keeps the `budget` best-scoring nodes that the limits allow.

    No node outranks its parent or an earlier sibling. So whether a node is kept depends only on
    nodes whose scores say nothing about its token, which keeps rejection sampling exact.
    """

    def __init__(self, limits: TreeLimits, budget: int) -> None:
        self._limits, self._budget = limits, budget
        self._best: list[Node] = []  # by falling score, and in draw order among equals
        self._depth = 0
        self.root = Node(None, token=-1, score=1.0, depth=0)

    def expand(self, parent: Node, guesses: Guesses) -> None:
        parent.drawn_from, score = guesses.drawn_from, parent.score
        for token, chance in zip(guesses.tokens, guesses.chances, strict=True):
            score = min(score, parent.score * chance)
            # The root's first child is always kept, since its pass has been paid for.
            unlikely = score < self._limits.min_score and bool(self._best)
            if unlikely or len(parent.children) == self._limits.max_children:
                break
            parent.children.append(Node(parent, token, score, parent.depth + 1))
            self._best.append(parent.children[-1])
        self._best.sort(key=lambda node: -node.score)
        del self._best[self._budget :]

    def next_level(self, *, free: bool = False) -> list[Node]:
        """The nodes to expand next, which takes no pass if `free`. None means the tree is done."""
        self._depth += 1
        if self._depth >= self._limits.max_depth:
            return []
        least = self._limits.min_score * (1 if free else EXPANSION_FACTOR)
        return [
            node
            for node in self._best[: self._budget - 1]  # a child of the last would rank after it
            if node.depth == self._depth and node.score >= least
        ]

    def nodes(self) -> list[Node]:
        """The kept nodes, depth first, so that the likeliest path's KV is already in place."""
        kept, order, stack = set(self._best), [], [self.root]
        while stack:
            order.append(stack.pop())
            stack += [child for child in reversed(order[-1].children) if child in kept]
        return order[1:]

    def tree(self) -> Tree:
        nodes = self.nodes()
        index: dict[Node | None, int] = {n: i for i, n in enumerate([self.root, *nodes], ROOT)}
        parents = dict.fromkeys(node.parent for node in nodes)
        return Tree(
            tuple(index[node.parent] for node in nodes),
            tuple(node.token for node in nodes),
            tuple(node.score for node in nodes),
            tuple(
                Proposal(index[parent], tuple(parent.drawn_from), tuple(parent.drawn_from.values()))
                for parent in parents
                if parent and parent.drawn_from
            ),
        )
