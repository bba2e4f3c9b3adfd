"""Turns a draft's logits into the children of a node, as each acceptance rule needs them."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from drafter_svc.drafter import Sequence
from drafter_svc.growth import Guesses
from drafter_svc.settings import PROPOSAL_TOKENS
from draftwire.ops.logits import edited
from draftwire.ops.sampling import Draw, Sampler
from draftwire.sampling import Sampling
from draftwire.shaping import Path

UNFILTERED = Sampling()

# These shape the scores, and so the speed. They cannot change the output.
FIRST_DRAW_CHANCE = (0.45, 0.95)  # from a flat proposal, and from a certain one
LATER_DRAW_CHANCE = 0.35  # given that the earlier siblings were rejected


def guess(sampler: Sampler, logits: Tensor, parents: list[tuple[Sequence, Path]]) -> list[Guesses]:
    """One row of logits for each parent, which is given as its sequence and its path."""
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
    rows = zip(parents, top.indices.cpu().numpy(), top.values.cpu().numpy(), strict=True)
    return [_guess(sequence, tokens, weights) for (sequence, _), tokens, weights in rows]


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
