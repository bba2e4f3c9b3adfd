"""From a draft's likeliest tokens, and lookup's hint, to the children that a node may have."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from drafter_svc.lookup.index import Index
from drafter_svc.settings import PROPOSAL_TOKENS
from drafter_svc.tree.builder import Candidates, Hint
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.sampling.processors import Path, RowProcessors
from draftwire.sampling.verification import Likeliest

# These shape the scores, and so the speed. They cannot change the output.
FIRST_DRAW_CHANCE = (0.45, 0.95)  # from a flat proposal, and from a certain one
LATER_DRAW_CHANCE = 0.35  # given that the earlier siblings were rejected
LATER_SHARES = [LATER_DRAW_CHANCE * (1 - LATER_DRAW_CHANCE) ** n for n in range(PROPOSAL_TOKENS)]


def candidates_from(
    likeliest: Likeliest,
    parents: list[Parent],
    processors: Mapping[int, RowProcessors],
    *,
    draws: bool,
    ranked: int,
) -> list[Candidates]:
    """Each parent has a row of `likeliest`, which this changes.

    Where children are chosen, `ranked` are enough to choose from.
    """
    count = min(each.target.max_proposal_tokens for each, _ in parents)
    tokens, weights = (each[:, :count] for each in likeliest)
    hints: list[Hint | None] = [None] * len(parents)
    for row, (sequence, path) in enumerate(parents):
        if sequence.lookup:
            allowed = processors[row].allowed if row in processors else None
            hints[row] = hint = _hint(sequence.lookup, path, allowed, tokens[row], weights[row])
            if hint and (share := sequence.calibration.trust(hint)):
                _mix_in(tokens[row], weights[row], hint.token, share)
    # A row has no weight if the draft's logits were not finite, or if the grammar allows nothing.
    totals = weights.sum(1, keepdims=True)
    # Still fp32, as on the wire, so the numbers sent are the numbers drawn from.
    draft_probs = weights / np.where(totals > 0, totals, np.float32(1))
    sequences = dict.fromkeys(each for each, _ in parents)
    drawing = {each for each in sequences if draws and not each.rules.sampling.repeatable}
    # Most of a row is of use only as a proposal.
    wanted = count if drawing else ranked
    tokens, draft_probs = tokens[:, :wanted], draft_probs[:, :wanted]
    counts = (draft_probs > 0).sum(1).tolist()
    rows = zip(parents, tokens.tolist(), draft_probs.tolist(), counts, hints, strict=True)
    return [
        _drawn(sequence, own[:count], probs[:count], hint)
        if count and sequence in drawing
        else Candidates(own[:count], probs[:count], None, None, hint)
        for (sequence, _), own, probs, count, hint in rows
    ]


def _hint(
    lookup: Index,
    path: Path,
    allowed: NDArray[np.bool_] | None,
    tokens: NDArray[np.int32],
    weights: NDArray[np.float32],
) -> Hint | None:
    source, chances = lookup.candidates(path, 1)
    for token, chance in chances.items():
        if allowed is None or allowed[token : token + 1].any():
            draft_prob = float(weights[tokens == token].sum())
            return Hint(source, token, chance, draft_prob, is_disputed=token != tokens[0])
    return None


def _mix_in(
    tokens: NDArray[np.int32], weights: NDArray[np.float32], token: int, share: float
) -> None:
    """Gives lookup's token a share of the draft's distribution, before anything is drawn."""
    if token not in tokens:
        tokens[-1], weights[-1] = token, 0
    weights[:] = (1 - share) * weights + share * weights.sum() * (tokens == token)
    order = np.argsort(-weights, kind="stable")
    tokens[:], weights[:] = tokens[order], weights[order]


def _drawn(
    sequence: Sequence, tokens: list[int], draft_probs: list[float], hint: Hint | None
) -> Candidates:
    flat, certain = FIRST_DRAW_CHANCE
    first = flat + (certain - flat) * draft_probs[0]
    chances = [first, *[(1 - first) * each for each in LATER_SHARES[: len(tokens) - 1]]]
    # The order of an exponential race is a draw without replacement.
    order = (sequence.random.exponential(size=len(tokens)) / draft_probs).argsort().tolist()
    proposal = dict(zip(tokens, draft_probs, strict=True))
    return Candidates([tokens[each] for each in order], chances, proposal, hint=hint)
