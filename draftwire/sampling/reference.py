"""The sampling kernels' specification: one row or tree at a time, in fp64, with the same noise."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import ROOT, Tree
from draftwire.sampling.verification import Draw, Outcome

NOISE, ACCEPTANCE = 0, 1  # the last word of a Philox counter


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = logits.double()
    if sampling.greedy:
        return (torch.arange(len(logits)) == logits.argmax()).double()
    ranked = logits.sort(descending=True).values
    floor = ranked[min(sampling.top_k or len(ranked), len(ranked)) - 1]
    if sampling.top_p < 1:
        mass = torch.softmax(ranked[ranked >= floor] / sampling.temperature, 0).cumsum(0)
        floor = ranked[int((mass < sampling.top_p).sum())]
    probs = torch.softmax(logits / sampling.temperature, 0)
    probs[(logits < floor) | (probs < sampling.min_p * probs.max())] = 0
    return probs / probs.sum()


def philox(key: int, counter: list[ArrayLike]) -> NDArray[np.uint64]:
    """Philox4x32-10: the four words, in the last axis, of each four-word counter."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for step in range(10):
        key_low = (key + step * 0x9E3779B9) % 2**32
        key_high = ((key >> 32) + step * 0xBB67AE85) % 2**32
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32) ^ b ^ key_low, (first >> 32) ^ d ^ key_high
        b, d = second % 2**32, first % 2**32
    return np.stack([a, b, c, d], axis=-1)


def uniforms(key: int, position: int, purpose: int, groups: int, sample_index: int = 0) -> Tensor:
    """[groups, 4], strictly inside (0, 1)."""
    words = philox(key, [np.arange(groups), position, sample_index, purpose])
    return torch.from_numpy((words + 0.5) / 2**32)


def gumbel(key: int, position: int, vocab: int, sample_index: int = 0) -> Tensor:
    uniform = uniforms(key, position, NOISE, vocab // 4 + 1, sample_index).flatten()[:vocab]
    return -(-uniform.log()).log()


def verify(logits: Tensor, tree: Tree, draw: Draw) -> Outcome:
    node, key, vocab = ROOT, draw.philox_key, logits.shape[1]
    while True:
        path, children = tree.path_to(node), tree.children()[node]
        position = draw.position + len(path)
        residual = probabilities(logits[node + 1], draw.sampling)
        accepted = None
        if not draw.sampling.repeatable:
            coins = uniforms(key, position, ACCEPTANCE, len(tree) + 1)[1:, 0]
            accepted, residual = _reject_in_turn(residual, tree, node, coins)
        token = int((residual.log() + gumbel(key, position, vocab, draw.sample_index)).argmax())
        if draw.sampling.repeatable:
            accepted = next((child for child in children if tree.tokens[child] == token), None)
        if accepted is None:
            return Outcome(path, token)
        node = accepted


def _reject_in_turn(
    residual: Tensor, tree: Tree, parent: int, coins: Tensor
) -> tuple[int | None, Tensor]:
    proposed = torch.zeros_like(residual)
    for proposal in tree.proposals:
        if proposal.parent == parent:
            proposed[list(proposal.tokens)] = torch.tensor(proposal.draft_probs).double()
    for child in tree.children()[parent]:
        token = tree.tokens[child]
        if child in tree.drawn_nodes():
            draft_probs = proposed / proposed.sum()
        else:
            draft_probs = (torch.arange(len(residual)) == token).double()
        if coins[child] < residual[token] / draft_probs[token]:
            return child, residual
        residual = (residual - draft_probs).clamp(min=0)
        residual /= residual.sum()
        proposed[token] = 0
    return None, residual
