"""Turns a draft's logits into trees, as each acceptance rule needs them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drafter_svc.methods.base import Sequence
from drafter_svc.settings import PROPOSAL_TOKENS, TreeLimits
from drafter_svc.tree.builder import Guesses
from drafter_svc.tree.expansion import Growth, Parent
from draftwire.sampling.logits import edited
from draftwire.sampling.processors import Path
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw, Sampler

UNFILTERED = Sampling()

# These shape the scores, and so the speed. They cannot change the output.
FIRST_DRAW_CHANCE = (0.45, 0.95)  # from a flat proposal, and from a certain one
LATER_DRAW_CHANCE = 0.35  # given that the earlier siblings were rejected
LOOKUP_DOUBT = 2  # a power of lookup's chance: the draft has read the same text


def by_model(
    sampler: Sampler, limits: TreeLimits, logits_of: Callable[[list[Parent]], Tensor]
) -> Growth:
    return Growth(limits, lambda parents: guess(sampler, logits_of(parents), parents))


def grow_from_block(
    sampler: Sampler, limits: TreeLimits, blocks: dict[Sequence, Tensor]
) -> list[Tree]:
    """From one row of logits for each depth, which all the nodes of that depth share."""

    def logits_of(parents: list[Parent]) -> Tensor:
        return torch.stack([blocks[each][len(path)] for each, path in parents])

    return replace(by_model(sampler, limits, logits_of), free=True).trees([*blocks])


def by_sequence(parents: list[Parent]) -> Iterator[tuple[Sequence, list[Path]]]:
    for sequence, own in groupby(parents, lambda parent: parent[0]):
        yield sequence, [path for _, path in own]


def guess(sampler: Sampler, logits: Tensor, parents: list[Parent]) -> list[Guesses]:
    """One row of logits for each parent."""
    # Embedding tables are padded to different sizes, and the target's may be the smaller.
    target = parents[0][0].target
    logits = logits[:, : target.vocab_size]
    edits = {
        row: each.shaper.edits(path, logits.shape[1])
        for row, (each, path) in enumerate(parents)
        if each.shaper.active
    }
    probs = sampler.probabilities(edited(logits, edits), [_draw(*each) for each in parents])
    top = probs.topk(min(PROPOSAL_TOKENS, target.max_proposal_tokens, probs.shape[1]))
    guesses = []
    for row, own in enumerate(
        zip(top.indices.cpu().numpy(), top.values.cpu().numpy(), strict=True)
    ):
        sequence, path = parents[row]
        allowed = edits[row].allowed if row in edits else None
        for token, chance in sequence.lookup.guesses(path, 1).items() if sequence.lookup else ():
            if allowed is None or allowed[token : token + 1].any():
                own = _mix_in(*own, token, chance**LOOKUP_DOUBT)
        guesses.append(_guess(sequence, *own))
    return guesses


def _mix_in(
    tokens: NDArray[np.int64], weights: NDArray[np.float32], token: int, share: float
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Gives lookup's token a share of the draft's distribution, before anything is drawn."""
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


def _guess(sequence: Sequence, tokens: NDArray[np.int64], weights: NDArray[np.float32]) -> Guesses:
    if not weights[0]:  # the draft's logits were not finite, or the grammar allows nothing
        return Guesses([], [])
    # Still fp32, as on the wire, so the numbers sent are the numbers drawn from.
    draft_probs = weights / weights.sum()
    tokens, draft_probs = tokens[draft_probs > 0], draft_probs[draft_probs > 0]
    if sequence.rules.sampling.repeatable:
        return Guesses(tokens.tolist(), draft_probs.tolist())

    first = np.interp(draft_probs[0], (0, 1), FIRST_DRAW_CHANCE)
    later = (1 - first) * LATER_DRAW_CHANCE * (1 - LATER_DRAW_CHANCE) ** np.arange(len(tokens) - 1)
    # The order of an exponential race is a draw without replacement.
    order = np.argsort(sequence.random.exponential(size=len(tokens)) / draft_probs)
    proposal = dict(zip(tokens.tolist(), draft_probs.tolist(), strict=True))
    return Guesses(tokens[order].tolist(), [float(first), *later.tolist()], proposal)
