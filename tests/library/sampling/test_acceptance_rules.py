"""One step through the compiled kernel, on cases whose exact answers are known.

Each case is a way to draft. The wrong ones must fail the very test that the right ones pass,
and must fail it by giving the distribution that enumeration predicts for them.
"""

import random

import pytest
import torch

from draftwire import Sampling
from draftwire.sampling.tree import ROOT, Proposal, Tree
from draftwire.sampling.verification import Draw
from tests.support.statistics import follows

TRIALS = 20_000
TARGET = {0: 0.4, 1: 0.3, 2: 0.3}
DRAFT = {0: 0.6, 1: 0.3, 2: 0.1}
TOP_TWO = {0: 2 / 3, 1: 1 / 3}
# The kernel takes a chosen token out of the proposal. To make it test against the whole of DRAFT,
# as the wrong rule does, token 2's share is reported under a token that the target never gives.
WHOLE = {0: 0.6, 1: 0.3, 3: 0.1}
WITHOUT_TOKEN_2 = {0: 4 / 7, 1: 3 / 7, 2: 0}


def draw(rng, count, probs=DRAFT):
    left, tokens = dict(probs), []
    for _ in range(count):
        tokens += rng.choices(list(left), list(left.values()))
        del left[tokens[-1]]
    return tokens


def children(tokens, reported=None, chosen=0):
    proposals = (
        (Proposal(ROOT, tuple(reported), tuple(reported.values()), chosen),) if reported else ()
    )
    return Tree((ROOT,) * len(tokens), tuple(tokens), (0.0,) * len(tokens), proposals)


def second_unless_first_is_0(rng):
    tokens = draw(rng, 2)
    return children(tokens[:1] if tokens[0] == 0 else tokens, DRAFT)


def keeping(tokens, keep):
    return [token for token in tokens if keep(token)]


RIGHT = {
    "one drawn": (lambda rng: children(draw(rng, 1), DRAFT), 0.80),
    "two drawn": (lambda rng: children(draw(rng, 2), DRAFT), 0.85),
    "two chosen": (lambda rng: children([0, 1]), 0.70),
    "one drawn from the top two": (lambda rng: children(draw(rng, 1, TOP_TWO), TOP_TWO), 0.70),
    "one chosen, one drawn from the rest": (
        lambda rng: children([2, *draw(rng, 1, TOP_TWO)], TOP_TWO, chosen=1),
        14 / 15,
    ),
    "a second drawn depending on the first": (second_unless_first_is_0, 0.80),
}
WRONG = {
    "chosen but tested as drawn": (lambda rng: children([0], DRAFT), TARGET, (2 / 3, 0, 1 / 3)),
    "kept only if likely": (
        lambda rng: children(keeping(draw(rng, 1), lambda t: DRAFT[t] > 0.5), DRAFT),
        TARGET,
        (0.56, 0.12, 0.32),
    ),
    "dropped if it repeats a chosen one": (
        lambda rng: children([2, *keeping(draw(rng, 1), lambda t: t != 2)], WHOLE, chosen=1),
        TARGET | {3: 0},
        (0.44, 0.26, 0.30),
    ),
    "pruned if forbidden": (
        lambda rng: children(keeping(draw(rng, 1), lambda t: t != 2), DRAFT),
        WITHOUT_TOKEN_2,
        (22 / 35, 13 / 35, 0),
    ),
    "sorted after drawing": (
        lambda rng: children(sorted(draw(rng, 2)), DRAFT),
        TARGET,
        (0.616, 0.076, 0.308),
    ),
    "drawn from the cut, reported as the whole": (
        lambda rng: children(draw(rng, 1, TOP_TWO), DRAFT),
        TARGET,
        (4 / 9, 1 / 3, 2 / 9),
    ),
}


def step(sampler, draft, target, *, seeded=False):
    """The first token emitted in each trial, and whether it was a child."""
    rng = random.Random(0)
    trees = [draft(rng) for _ in range(TRIALS)]
    logits = torch.tensor(list(target.values())).log().repeat(sum(len(t) + 1 for t in trees), 1)
    draws = [Draw(Sampling(seed=n if seeded else None), 7, key=n) for n in range(TRIALS)]
    outcomes = sampler.verify(logits, trees, draws)
    pairs = zip(trees, outcomes, strict=True)
    tokens = [tree.tokens[each.path[0]] if each.path else each.token for tree, each in pairs]
    return tokens, [bool(each.path) for each in outcomes]


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_rule_emits_the_target_at_the_known_acceptance_rate(sampler, case):
    draft, rate = RIGHT[case]
    tokens, accepted = step(sampler, draft, TARGET)
    assert follows(tokens, TARGET)
    assert follows(accepted, {True: rate, False: 1 - rate})


def test_a_forbidden_child_that_is_still_tested_leaves_the_target_intact(sampler):
    tokens, _ = step(sampler, RIGHT["one drawn"][0], WITHOUT_TOKEN_2)
    assert follows(tokens, WITHOUT_TOKEN_2)


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_rule_fails_the_same_test(sampler, case):
    draft, target, emitted = WRONG[case]
    tokens, _ = step(sampler, draft, target)
    assert not follows(tokens, target)
    assert follows(tokens, dict(enumerate(emitted)))


def test_shared_noise_is_exact_however_the_tree_was_built(sampler):
    def any_wrong_way(rng):
        return rng.choice(list(WRONG.values()))[0](rng)

    target = TARGET | {3: 0}
    tokens, accepted = step(sampler, any_wrong_way, target, seeded=True)
    assert follows(tokens, target)
    assert any(accepted)
    assert tokens == step(sampler, lambda rng: Tree(), target, seeded=True)[0]
