"""What all neural methods share: from a draft's logits to the candidates for a tree."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drafter_svc.methods.base import Drafter
from drafter_svc.settings import PROPOSAL_TOKENS, TreeLimits
from drafter_svc.tree.builder import Candidates, Hint
from drafter_svc.tree.expansion import expand_trees
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.backends.base import Backend
from draftwire.sampling.logits import apply_processors
from draftwire.sampling.processors import Path
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw, Sampler
from draftwire.weights.checkpoint import Checkpoint

UNFILTERED = Sampling()

# These shape the scores, and so the speed. They cannot change the output.
FIRST_DRAW_CHANCE = (0.45, 0.95)  # from a flat proposal, and from a certain one
LATER_DRAW_CHANCE = 0.35  # given that the earlier siblings were rejected


class NeuralDrafter(Drafter):
    """A method that gives a row of logits for each node that is expanded."""

    levels_are_free = False

    def __init__(self, backend: Backend, checkpoint: Checkpoint, limits: TreeLimits) -> None:
        """The checkpoint is the one whose tokenizer it uses."""
        self.limits, self._sampler, self.hardware = limits, backend.sampler, backend.hardware
        self.tokenizer = checkpoint.tokenizer
        self.tokenizer_fingerprint = checkpoint.tokenizer_fingerprint

    @abstractmethod
    def logits(self, parents: list[Parent]) -> Tensor:
        """One row for each parent. All are of one level, or of the trees drafted ahead."""

    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        return expand_trees(self, sequences)

    def candidates(self, parents: list[Parent]) -> list[Candidates]:
        return candidates_from(self._sampler, self.logits(parents), parents)


def rows_by_depth(blocks: dict[Sequence, Tensor], parents: list[Parent]) -> Tensor:
    """For a method that drafts a block in one pass: all the nodes of a depth share one row."""
    return torch.stack([blocks[each][len(path)] for each, path in parents])


def by_sequence(parents: list[Parent]) -> Iterator[tuple[Sequence, list[Path]]]:
    for sequence, own in groupby(parents, lambda parent: parent[0]):
        yield sequence, [path for _, path in own]


def candidates_from(sampler: Sampler, logits: Tensor, parents: list[Parent]) -> list[Candidates]:
    """One row of logits for each parent."""
    # Embedding tables are padded to different sizes, and the target's may be the smaller.
    target = parents[0][0].target
    logits = logits[:, : target.vocab_size]
    processors = {
        row: each.processor.for_row(path, logits.shape[1])
        for row, (each, path) in enumerate(parents)
        if each.processor.active
    }
    probs = sampler.probabilities(
        apply_processors(logits, processors), [_draw(*each) for each in parents]
    )
    top = probs.topk(min(PROPOSAL_TOKENS, target.max_proposal_tokens, probs.shape[1]))
    # In one copy, so that a level waits for a GPU once. fp32 holds any token's number exactly.
    tokens, weights = torch.stack([top.indices.float(), top.values]).cpu().numpy()
    candidates = []
    for row, own in enumerate(zip(tokens.astype(np.int64), weights, strict=True)):
        sequence, path = parents[row]
        allowed = processors[row].allowed if row in processors else None
        if hint := _hint(sequence, path, allowed, *own):
            own = _mix_in(*own, hint.token, sequence.calibration.trust(hint))
        candidates.append(replace(_draw_or_rank(sequence, *own), hint=hint))
    return candidates


def _hint(
    sequence: Sequence,
    path: Path,
    allowed: NDArray[np.bool_] | None,
    tokens: NDArray[np.int64],
    weights: NDArray[np.float32],
) -> Hint | None:
    if not sequence.lookup:
        return None
    source, chances = sequence.lookup.candidates(path, 1)
    for token, chance in chances.items():
        if allowed is None or allowed[token : token + 1].any():
            draft_prob = float(weights[tokens == token].sum())
            return Hint(source, token, chance, draft_prob, is_disputed=token != tokens[0])
    return None


def _mix_in(
    tokens: NDArray[np.int64], weights: NDArray[np.float32], token: int, share: float
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Gives lookup's token a share of the draft's distribution, before anything is drawn."""
    if not share:
        return tokens, weights
    if token not in tokens:
        tokens[-1], weights[-1] = token, 0
    weights = ((1 - share) * weights + share * weights.sum() * (tokens == token)).astype(np.float32)
    order = np.argsort(-weights, kind="stable")
    return tokens[order], weights[order]


def _draw(sequence: Sequence, path: Path) -> Draw:
    rules = sequence.rules
    # A greedy distribution is all or nothing, so confidence is read at temperature 1.
    sampling = UNFILTERED if rules.sampling.greedy else rules.sampling
    return Draw(sampling, len(sequence.tokens) + len(path), sample_index=rules.sample_index)


def _draw_or_rank(
    sequence: Sequence, tokens: NDArray[np.int64], weights: NDArray[np.float32]
) -> Candidates:
    if not weights[0]:  # the draft's logits were not finite, or the grammar allows nothing
        return Candidates([], [])
    # Still fp32, as on the wire, so the numbers sent are the numbers drawn from.
    draft_probs = weights / weights.sum()
    tokens, draft_probs = tokens[draft_probs > 0], draft_probs[draft_probs > 0]
    if sequence.rules.sampling.repeatable:
        return Candidates(tokens.tolist(), draft_probs.tolist())

    first = np.interp(draft_probs[0], (0, 1), FIRST_DRAW_CHANCE)
    later = (1 - first) * LATER_DRAW_CHANCE * (1 - LATER_DRAW_CHANCE) ** np.arange(len(tokens) - 1)
    # The order of an exponential race is a draw without replacement.
    order = np.argsort(sequence.random.exponential(size=len(tokens)) / draft_probs)
    proposal = dict(zip(tokens.tolist(), draft_probs.tolist(), strict=True))
    return Candidates(tokens[order].tolist(), [float(first), *later.tolist()], proposal)
