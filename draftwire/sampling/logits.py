"""Applies logits processors and takes log probabilities, in torch, on either device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwire.sampling.processors import RowProcessors, Score, TokenValues


def apply_processors(logits: Tensor, processors: Mapping[int, RowProcessors]) -> Tensor:
    """An fp32 copy with each row processed, or if no row has processors, `logits` itself."""
    if not processors:
        return logits
    logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    flat = logits.view(-1)
    if bias := _join(logits, {row: each.bias for row, each in processors.items()}):
        flat[bias.at] += bias.by
    if repetition := _join(logits, {row: each.repetition for row, each in processors.items()}):
        old = flat[repetition.at]
        flat[repetition.at] = torch.where(old > 0, old / repetition.by, old * repetition.by)
    if penalty := _join(logits, {row: each.penalty for row, each in processors.items()}):
        flat[penalty.at] += penalty.by
    if masks := {row: each.allowed for row, each in processors.items() if each.allowed is not None}:
        allowed = torch.from_numpy(np.stack([*masks.values()])).to(logits.device)
        logits[[*masks]] = logits[[*masks]].where(allowed, -torch.inf)
    return logits


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Score]:
    """For one token in each row."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs[range(len(tokens)), tokens].tolist()
    best, ids = logprobs.topk(min(alternatives, logits.shape[1]))
    rows = zip(own, ids.tolist(), best.tolist(), strict=True)
    return [Score(logprob, [*zip(*top, strict=True)]) for logprob, *top in rows]


class _Joined(NamedTuple):
    at: Tensor  # into the flattened logits
    by: Tensor


def _join(logits: Tensor, rows: Mapping[int, TokenValues | None]) -> _Joined | None:
    """Leaves out tokens beyond the logits' width: a draft's table may be the smaller one."""
    width, places, values = logits.shape[1], [], []
    for row, amounts in rows.items():
        if amounts:
            within = amounts.tokens < width
            places.append(row * width + amounts.tokens[within])
            values.append(amounts.values[within])
    if not places:
        return None
    arrays = np.concatenate(places), np.concatenate(values, dtype=np.float32)
    return _Joined(*(torch.from_numpy(each).to(logits.device) for each in arrays))
