"""Fits a head to the target's distributions, and scores its first guesses."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from tests.support.eagle3.answers import Answer
from tests.support.eagle3.head import Head

DEPTH = 2  # the second level learns from the head's own states


def commonest_tokens(answers: Sequence[Answer], count: int) -> Tensor:
    """A draft vocabulary. Among equals, low ids win: a tokenizer gives those to common tokens."""
    uses = torch.cat([each.tokens[each.prompt_length :] for each in answers])
    ranked = uses.bincount(minlength=count).argsort(descending=True, stable=True)
    return ranked[:count].sort().values


def fit(
    head: Head,
    answers: Sequence[Answer],
    *,
    epochs: int,
    batch: int,
    rate: float,
    report: Callable[[int, float], None] = lambda *_: None,
) -> None:
    ordered, shuffle = sorted(answers, key=lambda each: len(each.tokens)), random.Random(0)
    batches = [ordered[start : start + batch] for start in range(0, len(ordered), batch)]
    optimizer = torch.optim.AdamW(
        head.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, epochs * len(batches), pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        total = 0.0
        for each in shuffle.sample(batches, len(batches)):
            loss = _loss(head, each)
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.item()
        report(epoch + 1, total / len(batches))


@torch.no_grad()
def first_guesses(head: Head, answer: Answer) -> list[bool]:
    """For each token of the answer but its first, whether the head's best guess is right."""
    [states] = head.unroll(answer.tokens[None], answer.features[None], 1)
    guesses = head.vocabulary[head.lm_head(states[0, answer.prompt_length - 1 : -1]).argmax(1)]
    return (guesses == answer.tokens[answer.prompt_length + 1 :]).tolist()


def served_share(hits: Sequence[Sequence[bool]], *, max_tokens: int) -> float:
    """The share of one-node trees that would be accepted, given each answer's `first_guesses`.

    After a hit the target adds a token of its own, so the guess for that one is never made.
    """
    made = []
    for own in hits:
        at = 0
        while at < min(len(own), max_tokens - 2):  # no tree is asked for the last token
            made.append(own[at])
            at += 1 + own[at]
    return sum(made) / len(made)


def _loss(head: Head, answers: Sequence[Answer]) -> Tensor:
    tokens, features, finals = (
        pad_sequence([getattr(each, part) for each in answers], batch_first=True)
        for part in ("tokens", "features", "finals")
    )
    # The target's state at position j gave token j + 1, which row j - 1 - level predicts.
    at = torch.arange(features.shape[1])
    taught = torch.stack([(each.prompt_length <= at) & (at < len(each.finals)) for each in answers])
    wanted = head.lm_head(finals[taught].float()).softmax(-1)
    levels = enumerate(head.unroll(tokens, features, DEPTH))
    guesses = [head.lm_head(states.roll(1 + level, 1)[taught]) for level, states in levels]
    return torch.stack([cross_entropy(each, wanted) for each in guesses]).mean()
