"""Logits to probabilities, and both acceptance rules: the interface, and the kernels' inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from struct import Struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree

NO_TOKEN = -1  # the logits held NaN or +inf, or only -inf
ROOM = 2  # kRoom in kernels/portable/distribution.h

# Settings in kernels/portable/distribution.h.
SETTINGS = Struct("=QfffiiHH")
SETTINGS_WORDS = SETTINGS.size // 4


class Draw(NamedTuple):
    """How the token at `position` is drawn. `key` is the randomness of an unseeded request."""

    sampling: Sampling
    position: int
    key: int = 0
    sample_index: int = 0

    @property
    def philox_key(self) -> int:
        return self.key if self.sampling.seed is None else self.sampling.seed


class Outcome(NamedTuple):
    """The accepted nodes, and the target's own token after them."""

    path: tuple[int, ...]
    token: int


class Likeliest(NamedTuple):
    """Each row's likeliest tokens, best first. Where they run out, NO_TOKEN has the weight 0."""

    tokens: NDArray[np.int32]  # [rows, count]
    weights: NDArray[np.float32]

    @classmethod
    def of(cls, found: Tensor) -> "Likeliest":
        """Waits for what a kernel has found, and sorts it."""
        words = found.cpu().numpy()
        tokens, weights = words[..., 0], words[..., 1].view(np.float32)
        order = np.argsort(-weights, kind="stable")[:, : words.shape[1] // ROOM]
        rows = np.arange(len(words))[:, None]
        return cls(tokens[rows, order], weights[rows, order])

    def take(self, rows: list[int]) -> "Likeliest":
        return Likeliest(self.tokens[rows], self.weights[rows])


Project = Callable[[Tensor], Tensor]  # from states to logits
Choose = Callable[[Tensor, Sequence[Draw]], Tensor]  # from states to what `Likeliest.of` reads


class Sampler(ABC):
    """One device's kernels. reference.py is their specification."""

    @abstractmethod
    def likeliest(self, logits: Tensor, draws: Sequence[Draw], count: int) -> Tensor:
        """Starts the search for each row's likeliest tokens, whose result `Likeliest.of` reads.

        A weight is a token's probability. In a repeatable row it is divided by the shared noise,
        so the first token is the one drawn.
        """

    def chooser(self, project: Project, trial: Tensor, count: int, max_batch: int) -> Choose:
        """Readies `project` and `likeliest` as one piece of work, for states like `trial`."""
        return lambda states, draws: self.likeliest(project(states), draws, count)

    @abstractmethod
    def verify(
        self,
        logits: Tensor,
        trees: Sequence[Tree],
        draws: Sequence[Draw],
        roots: Sequence[int] | None = None,
    ) -> list[Outcome]:
        """Walks each tree, whose rows of `logits` are its root's and then each node's.

        `roots` says where those start. By default, each tree follows the one before.
        """


class Forest(NamedTuple):
    """Trees as the arrays of Forest in kernels/portable/verify.h."""

    roots: NDArray[np.int32]
    row_starts: NDArray[np.int32]
    parents: NDArray[np.int32]
    tokens: NDArray[np.int32]
    drawn: NDArray[np.int32]
    proposal_starts: NDArray[np.int32]
    proposal_tokens: NDArray[np.int32]
    draft_probs: NDArray[np.float32]

    @classmethod
    def of(
        cls, trees: Sequence[Tree], shape: Sequence[int], roots: Sequence[int] | None = None
    ) -> "Forest":
        """`shape` is that of the logits."""
        starts = np.array([0, *accumulate(1 + len(each.tokens) for each in trees)], np.int32)
        drawn, sizes = np.zeros(starts[-1], np.int32), np.zeros(starts[-1] + 1, np.int32)
        parents: list[int] = []
        tokens: list[int] = []
        proposed: list[int] = []
        draft_probs: list[float] = []
        for tree in trees:
            first_node = len(tokens) + 1
            parents += (-1, *[first_node + each for each in tree.parents])
            tokens += (0, *tree.tokens)
            if tree.proposals:
                drawn[[first_node + each for each in tree.drawn_nodes()]] = True
                for proposal in sorted(tree.proposals, key=lambda each: each.parent):
                    sizes[first_node + proposal.parent + 1] = len(proposal.tokens)
                    proposed += proposal.tokens
                    draft_probs += proposal.draft_probs
        named = np.array(tokens + proposed, np.int64)
        if not 0 <= named.min(initial=0) <= named.max(initial=0) < shape[1]:
            raise ValueError("a token is outside the vocabulary")
        rows = starts[:-1] if roots is None else np.array(roots, np.int32)
        if rows.min(initial=0) < 0 or (rows + starts[1:] - starts[:-1]).max(initial=0) > shape[0]:
            raise ValueError("a tree lies beyond the logits")
        return cls(
            rows,
            starts,
            np.array(parents, np.int32),
            named[: len(tokens)].astype(np.int32),
            drawn,
            sizes.cumsum(dtype=np.int32),
            named[len(tokens) :].astype(np.int32),
            np.array(draft_probs, np.float32),
        )


def pack_settings(draws: Sequence[Draw]) -> NDArray[np.int32]:
    """[draws, SETTINGS_WORDS]"""
    rows, last, row = bytearray(), None, b""
    for draw in draws:
        if draw is not last:  # the nodes of a level share theirs
            last, sampling = draw, draw.sampling
            temperature = 0 if sampling.greedy else sampling.temperature
            filters = (sampling.top_p, sampling.min_p, sampling.top_k)
            noise = (draw.position, draw.sample_index, sampling.repeatable)
            row = SETTINGS.pack(draw.philox_key, temperature, *filters, *noise)
        rows += row
    return np.frombuffer(rows, np.int32).reshape(-1, SETTINGS_WORDS)


def outcomes(trees: Sequence[Tree], walks: list[list[int]]) -> list[Outcome]:
    """From the last row and the token that a kernel gives for each tree."""
    pairs = zip(trees, walks, strict=True)
    return [Outcome(tree.path_to(row - 1), token) for tree, (row, token) in pairs]
