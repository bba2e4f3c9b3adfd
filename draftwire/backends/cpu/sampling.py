"""The sampling kernels on the CPU."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from draftwire.backends.cpu import native
from draftwire.backends.cpu.layers import as_rows
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw, Forest, Outcome, Sampler, outcomes, pack_settings


class CpuSampler(Sampler):
    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        out = logits.new_empty(logits.shape)
        native.kernels.probabilities(as_rows(logits), pack_settings(draws), as_rows(out))
        return out

    def verify(self, logits: Tensor, trees: Sequence[Tree], draws: Sequence[Draw]) -> list[Outcome]:
        forest, out = Forest.of(trees, logits.shape[1]), np.empty((len(trees), 2), np.int32)
        native.kernels.verify(as_rows(logits), pack_settings(draws), *forest, out)
        return outcomes(trees, out.tolist())
