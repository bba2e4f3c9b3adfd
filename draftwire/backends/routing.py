"""DeepSeek-V3's choice of experts, in torch. A GPU runs this, and the CPU mirrors it."""

import torch
from torch import Tensor

from draftwire.models.blueprint import Grouping


def route_in_groups(
    logits: Tensor, bias: Tensor, grouping: Grouping, top_k: int, *, renormalise: bool
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, [rows, top_k], from fp32 logits [rows, experts]."""
    scores = logits.sigmoid()
    groups = (scores + bias).view(len(scores), grouping.groups, -1)
    worst = groups.topk(2).values.sum(-1).topk(grouping.groups - grouping.kept, largest=False)
    penalty = torch.zeros_like(groups[..., 0]).scatter(1, worst.indices, -torch.inf)
    chosen = (groups + penalty[..., None]).flatten(1).topk(top_k).indices
    shares = scores.gather(1, chosen)
    if renormalise:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen, shares * grouping.scale
