"""Logits to probabilities, and both acceptance rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.ops import native
from draftwire.ops.layers import as_rows
from draftwire.sampling import Sampling
from draftwire.tree import Tree

NO_TOKEN = -1  # the logits held NaN or +inf, or only -inf

# Settings in kernels/portable/distribution.h.
SETTINGS = np.dtype("u8, f4, f4, f4, i4, i4, i4")


@dataclass(frozen=True)
class Draw:
    """How the token at `position` is drawn. `key` is the randomness of an unseeded request."""

    sampling: Sampling
    position: int
    key: int = 0

    @property
    def philox_key(self) -> int:
        return self.key if self.sampling.seed is None else self.sampling.seed


@dataclass(frozen=True)
class Outcome:
    """The accepted nodes, and the target's own token after them."""

    path: tuple[int, ...]
    token: int


def probabilities(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row's distribution, [rows, vocab], or zeros where it has none.

    A repeatable row is divided by its shared noise, so that its largest entry is the token drawn.
    """
    out = logits.new_empty(logits.shape)
    native.kernels.probabilities(as_rows(logits), _settings(draws), as_rows(out))
    return out


def verify(logits: Tensor, trees: Sequence[Tree], draws: Sequence[Draw]) -> list[Outcome]:
    """Walks each tree. `logits` holds, tree after tree, the root's row and then each node's."""
    parents, tokens, drawn, proposal_starts = [], [], [], [0]
    proposal_tokens: list[int] = []
    draft_probs: list[float] = []
    for tree in trees:
        parents += [-1, *(parent + 1 for parent in tree.parents)]
        tokens += [0, *tree.tokens]
        drawn_nodes = tree.drawn_nodes()
        proposals = {proposal.parent: proposal for proposal in tree.proposals}
        for node in range(-1, len(tree)):
            drawn.append(node in drawn_nodes)
            if proposal := proposals.get(node):
                proposal_tokens += proposal.tokens
                draft_probs += proposal.draft_probs
            proposal_starts.append(len(proposal_tokens))

    row_starts = [0, *accumulate(1 + len(tree) for tree in trees)]
    integers = (row_starts, parents, tokens, drawn, proposal_starts, proposal_tokens)
    out = np.empty((len(trees), 2), np.int32)
    native.kernels.verify(
        as_rows(logits),
        _settings(draws),
        *(np.array(each, np.int32) for each in integers),
        np.array(draft_probs, np.float32),
        out,
    )
    return [
        Outcome(tree.path_to(row - 1), token)
        for tree, (row, token) in zip(trees, out.tolist(), strict=True)
    ]


def _settings(draws: Sequence[Draw]) -> NDArray[np.uint8]:
    rows = []
    for draw in draws:
        sampling = draw.sampling
        temperature = 0 if sampling.greedy else sampling.temperature
        filters = (sampling.top_p, sampling.min_p, sampling.top_k)
        rows.append((draw.philox_key, temperature, *filters, draw.position, sampling.repeatable))
    return np.array(rows, SETTINGS).view(np.uint8)
