import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafter_svc.growth import Guesses, TreeBuilder
from drafter_svc.settings import TreeLimits


def grow(limits, chances_at, budget=None):
    """`chances_at` maps a path of tokens to its children's chances. Child k holds token k."""
    builder = TreeBuilder(limits, budget or limits.nodes)
    paths, level = {builder.root: ()}, [builder.root]
    while level:
        for node in level:
            chances = chances_at(paths[node])
            builder.expand(node, Guesses(list(range(len(chances))), chances))
            paths |= {child: (*paths[node], child.token) for child in node.children}
        level = builder.next_level()
    return builder.tree()


LIMITS = TreeLimits(max_depth=4, max_children=4, max_nodes=4, min_score=0.05)


def test_a_confident_draft_grows_deep():
    assert grow(LIMITS, lambda _: [0.9, 0.06, 0.02]).parents == (-1, 0, 1, 2)


def test_an_unsure_draft_grows_wide():
    assert grow(LIMITS, lambda _: [0.25, 0.2, 0.15, 0.1]).parents == (-1, -1, -1, -1)


def test_a_hopeless_draft_stops_after_one_pass_with_one_node():
    assert grow(LIMITS, lambda path: None if path else [0.02, 0.01]).parents == (-1,)


def test_a_chain_is_a_tree_of_width_one():
    limits = TreeLimits(max_depth=6, max_children=1, min_score=0)
    assert grow(limits, lambda _: [0.5, 0.4]).parents == (-1, 0, 1, 2, 3, 4)


def test_the_likeliest_path_comes_first():
    limits = TreeLimits(max_depth=2, max_children=2, max_nodes=3, min_score=0)
    assert grow(limits, lambda _: [0.6, 0.4]).parents == (-1, 0, -1)


@pytest.mark.parametrize(("depth", "children", "nodes"), [(4, 1, 4), (4, 2, 5), (256, 32, 256)])
def test_the_node_limit_defaults_from_the_other_two(depth, children, nodes):
    assert TreeLimits(depth, children).nodes == nodes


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

    tree = grow(TreeLimits(depth, children, min_score=0), chances_at, budget)
    tree.validate(vocab_size=children, max_nodes=budget)
    assert sorted(tree.scores) == sorted(scores_below((), 1.0))[-budget:]
    for siblings in tree.children().values():  # none is skipped, and none is out of turn
        assert [tree.tokens[node] for node in siblings] == list(range(len(siblings)))
