"""A tree of draft tokens, and the checks that it passes before it reaches a kernel."""

import math
from collections import defaultdict
from dataclasses import dataclass

from draftwire.errors import ProtocolError

ROOT = -1  # the parent of a tree's first level: the last committed token
MAX_NODES = 256
MAX_PROPOSAL_TOKENS = 256


@dataclass(frozen=True)
class Proposal:
    """What the children of `parent` were drawn from, after its first `chosen` children."""

    parent: int
    tokens: tuple[int, ...]
    draft_probs: tuple[float, ...]
    chosen: int = 0


@dataclass(frozen=True)
class Tree:
    """Nodes as parallel arrays: parents first, and siblings in the order they were drawn."""

    parents: tuple[int, ...] = ()
    tokens: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()
    proposals: tuple[Proposal, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def children(self) -> defaultdict[int, list[int]]:
        children = defaultdict(list)
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        return children

    def drawn_nodes(self) -> set[int]:
        """The nodes that were drawn from a proposal. The others were chosen."""
        children = self.children()
        return {node for each in self.proposals for node in children[each.parent][each.chosen :]}

    def path_to(self, node: int) -> tuple[int, ...]:
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return tuple(reversed(path))

    def token_paths(self) -> list[tuple[int, ...]]:
        """The tokens that lead to the root, which are none, and then to each node."""
        paths: list[tuple[int, ...]] = [()]
        for parent, token in zip(self.parents, self.tokens, strict=True):
            paths.append((*paths[1 + parent], token))
        return paths

    def validate(self, *, vocab_size: int, max_nodes: int) -> None:
        """Raises ProtocolError unless both acceptance rules are defined on this tree."""
        _require(len(self) <= max_nodes, f"it has {len(self)} nodes, for a budget of {max_nodes}")
        _require(len(self.parents) == len(self.scores) == len(self), "its arrays differ in length")
        _require(
            all(ROOT <= parent < node for node, parent in enumerate(self.parents)),
            "a parent does not precede its child",
        )
        _require(_within(self.tokens, vocab_size), "a token is outside the vocabulary")
        _require(all(0 <= score <= 1 for score in self.scores), "a score is not from 0 to 1")
        _require(
            len(set(zip(self.parents, self.tokens, strict=True))) == len(self),
            "two siblings hold the same token",
        )
        _require(
            len({proposal.parent for proposal in self.proposals}) == len(self.proposals),
            "a parent has two proposals",
        )
        children = self.children()
        for proposal in self.proposals:
            _require(ROOT <= proposal.parent < len(self), "a proposal has no parent")
            siblings = [self.tokens[node] for node in children[proposal.parent]]
            _validate_proposal(proposal, siblings, vocab_size)


def _validate_proposal(proposal: Proposal, siblings: list[int], vocab_size: int) -> None:
    tokens, probs = set(proposal.tokens), proposal.draft_probs
    _require(len(proposal.tokens) == len(probs), "a proposal's arrays differ in length")
    _require(len(probs) <= MAX_PROPOSAL_TOKENS, f"a proposal exceeds {MAX_PROPOSAL_TOKENS} tokens")
    _require(len(tokens) == len(probs), "a proposal repeats a token")
    _require(_within(proposal.tokens, vocab_size), "a proposed token is outside the vocabulary")
    _require(
        all(0 < prob <= 1 for prob in probs) and math.isclose(sum(probs), 1, abs_tol=1e-4),
        "draft probabilities must be positive and sum to 1",
    )
    _require(proposal.chosen <= len(siblings), "a proposal counts more children than there are")
    _require(tokens.isdisjoint(siblings[: proposal.chosen]), "a chosen token is also proposed")
    _require(tokens.issuperset(siblings[proposal.chosen :]), "a drawn token was not proposed")


def _within(tokens: tuple[int, ...], vocab_size: int) -> bool:
    return all(0 <= token < vocab_size for token in tokens)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ProtocolError(f"malformed tree: {fault}")
