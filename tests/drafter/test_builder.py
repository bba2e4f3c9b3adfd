import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafter_svc.settings import TreeLimits
from drafter_svc.tree.builder import Candidates, TreeBuilder
from tests.support.lockstep import fixed


def grow(limits, chances_at, budget=None, *, prices=None, pass_price=0):
    """`chances_at` maps a path of tokens to its children's chances. Child k holds token k."""
    prices = prices or [0, *[limits.min_score] * ((budget or limits.nodes) - 1)]
    builder = TreeBuilder(limits, prices)
    level = [builder.root]
    while level:
        for node in level:
            chances = chances_at(node.path)
            builder.expand(node, Candidates(list(range(len(chances))), chances))
        level = builder.next_level(pass_price)
    return builder.tree()


LIMITS = TreeLimits(max_depth=4, max_children=4, max_nodes=4, min_score=0.05)


def test_a_confident_draft_grows_deep():
    assert grow(LIMITS, lambda _: [0.9, 0.06, 0.02]).parents == (-1, 0, 1, 2)


def test_an_unsure_draft_grows_wide():
    assert grow(LIMITS, lambda _: [0.25, 0.2, 0.15, 0.1]).parents == (-1, -1, -1, -1)


def test_a_hopeless_draft_stops_after_one_pass_with_one_node():
    assert grow(LIMITS, lambda path: None if path else [0.02, 0.01]).parents == (-1,)


@pytest.mark.parametrize(
    ("prices", "nodes"), [([0.1] * 4, 4), ([0.1, 0.1, 0.6, 0.6], 2), ([0.9], 0)]
)
def test_each_node_must_reach_its_own_price(prices, nodes):
    assert len(grow(LIMITS, lambda _: [0.8], prices=prices)) == nodes


def test_no_pass_is_run_that_its_nodes_would_not_repay():
    depths = [len(grow(LIMITS, lambda _: [0.8], pass_price=each)) for each in (0.01, 0.5, 0.7)]
    assert depths == [4, 2, 1]


def test_a_chain_is_a_tree_of_width_one():
    limits = fixed(6, 1)
    assert grow(limits, lambda _: [0.5, 0.4]).parents == (-1, 0, 1, 2, 3, 4)


def test_the_likeliest_path_comes_first():
    limits = fixed(2, 2, 3)
    assert grow(limits, lambda _: [0.6, 0.4]).parents == (-1, 0, -1)


@pytest.mark.parametrize(("depth", "children", "nodes"), [(4, 1, 4), (4, 2, 5), (256, 32, 256)])
def test_the_node_limit_defaults_from_the_other_two(depth, children, nodes):
    assert fixed(depth, children).nodes == nodes


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 20), st.integers())
def test_the_tree_is_the_best_nodes_of_the_whole_tree(depth, children, budget, seed):
    def chances_at(path):  # unordered, and with ties
        return random.Random(f"{seed}{path}").choices([1.0, 0.5, 0.5, 0.25, 0.1], k=4)

    def scores_below(path, score):
        clamped = score
        for token, chance in enumerate(chances_at(path)[: children * (len(path) < depth)]):
            clamped = min(clamped, score * chance)
            yield clamped
            yield from scores_below((*path, token), clamped)

    tree = grow(fixed(depth, children), chances_at, budget)
    tree.validate(vocab_size=children, max_nodes=budget)
    assert sorted(tree.scores) == sorted(scores_below((), 1.0))[-budget:]
    for siblings in tree.children().values():  # none is skipped, and none is out of turn
        assert [tree.tokens[node] for node in siblings] == list(range(len(siblings)))


def test_a_draft_that_is_nearly_always_right_is_worth_a_dearer_pass():
    def next_level(hit_rate):
        builder = TreeBuilder(TreeLimits(), [0.1] * 4, hit_rate=hit_rate)
        builder.expand(builder.root, Candidates([1], [0.9]))
        return builder.next_level(pass_price=0.7)

    assert [len(next_level(each)) for each in (0.5, 0.8, 0.95)] == [0, 0, 1]
