"""Logits to probabilities, and both acceptance rules: the interface, and the kernels' inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import ROOT, Tree

NO_TOKEN = -1  # the logits held NaN or +inf, or only -inf

# Settings in kernels/portable/distribution.h.
SETTINGS = np.dtype("u8, f4, f4, f4, i4, i4, u2, u2")
SETTINGS_WORDS = SETTINGS.itemsize // 4


@dataclass(frozen=True)
class Draw:
    """How the token at `position` is drawn. `key` is the randomness of an unseeded request."""

    sampling: Sampling
    position: int
    key: int = 0
    sample_index: int = 0

    @property
    def philox_key(self) -> int:
        return self.key if self.sampling.seed is None else self.sampling.seed


@dataclass(frozen=True)
class Outcome:
    """The accepted nodes, and the target's own token after them."""

    path: tuple[int, ...]
    token: int


class Sampler(ABC):
    """One device's kernels. sampling_reference.py is their specification."""

    @abstractmethod
    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Each row's distribution in fp32, [rows, vocab], or zeros where it has none.

        A repeatable row is divided by its shared noise, so its largest entry is the token drawn.
        """

    @abstractmethod
    def verify(self, logits: Tensor, trees: Sequence[Tree], draws: Sequence[Draw]) -> list[Outcome]:
        """Walks each tree. `logits` holds, tree after tree, the root's row and then each node's."""


class Forest(NamedTuple):
    """Trees as the arrays of Forest in kernels/portable/verify.h."""

    row_starts: NDArray[np.int32]
    parents: NDArray[np.int32]
    tokens: NDArray[np.int32]
    drawn: NDArray[np.int32]
    proposal_starts: NDArray[np.int32]
    proposal_tokens: NDArray[np.int32]
    draft_probs: NDArray[np.float32]

    @classmethod
    def of(cls, trees: Sequence[Tree], vocab: int) -> "Forest":
        row_starts, parents, tokens, drawn, proposal_starts = [0], [], [], [], [0]
        proposal_tokens: list[int] = []
        draft_probs: list[float] = []
        for tree in trees:
            parents += [-1, *(row_starts[-1] + 1 + parent for parent in tree.parents)]
            tokens += [0, *tree.tokens]
            row_starts.append(len(tokens))
            drawn_nodes = tree.drawn_nodes()
            proposals = {proposal.parent: proposal for proposal in tree.proposals}
            for node in range(ROOT, len(tree)):
                drawn.append(node in drawn_nodes)
                if proposal := proposals.get(node):
                    proposal_tokens += proposal.tokens
                    draft_probs += proposal.draft_probs
                proposal_starts.append(len(proposal_tokens))
        if (named := tokens + proposal_tokens) and not 0 <= min(named) <= max(named) < vocab:
            raise ValueError("a token is outside the vocabulary")
        return cls(
            np.array(row_starts, np.int32),
            np.array(parents, np.int32),
            np.array(tokens, np.int32),
            np.array(drawn, np.int32),
            np.array(proposal_starts, np.int32),
            np.array(proposal_tokens, np.int32),
            np.array(draft_probs, np.float32),
        )


def pack_settings(draws: Sequence[Draw]) -> NDArray[np.int32]:
    """[draws, SETTINGS_WORDS]"""
    rows = []
    for draw in draws:
        sampling = draw.sampling
        temperature = 0 if sampling.greedy else sampling.temperature
        filters = (sampling.top_p, sampling.min_p, sampling.top_k)
        noise = (draw.position, draw.sample_index, sampling.repeatable)
        rows.append((draw.philox_key, temperature, *filters, *noise))
    return np.array(rows, SETTINGS).view(np.int32).reshape(-1, SETTINGS_WORDS)


def outcomes(trees: Sequence[Tree], walks: list[list[int]]) -> list[Outcome]:
    """From the last row and the token that a kernel gives for each tree."""
    pairs = zip(trees, walks, strict=True)
    return [Outcome(tree.path_to(row - 1), token) for tree, (row, token) in pairs]
