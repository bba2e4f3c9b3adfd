import math
from dataclasses import replace

import pytest

from draftwire.errors import ProtocolError
from draftwire.sampling.tree import Proposal, Tree

PROPOSAL = Proposal(-1, (2, 3), (0.75, 0.25), chosen=1)
TREE = Tree((-1, -1, 1), (1, 2, 2), (0.9, 0.5, 0.1), (PROPOSAL,))


def proposing(**changes):
    return replace(TREE, proposals=(replace(PROPOSAL, **changes),))


def test_a_tree_knows_its_paths_and_which_nodes_were_drawn():
    TREE.validate(vocab_size=300, max_nodes=3)
    assert [TREE.path_to(node) for node in range(-1, 3)] == [(), (0,), (1,), (1, 2)]
    assert TREE.drawn_nodes() == {1}


MALFORMED = [
    ("for a budget of 3", Tree((-1, 0, 1, 2), (1,) * 4, (0.0,) * 4)),
    ("its arrays differ", replace(TREE, scores=())),
    ("does not precede", replace(TREE, parents=(-1, 2, 1))),
    ("does not precede", replace(TREE, parents=(-2, -1, 1))),
    ("a token is outside", replace(TREE, tokens=(1, 2, 300))),
    ("a token is outside", replace(TREE, tokens=(1, 2, -1))),
    ("a score", replace(TREE, scores=(0.9, math.nan, 0.1))),
    ("two siblings", replace(TREE, tokens=(2, 2, 2))),
    ("two proposals", replace(TREE, proposals=(PROPOSAL, PROPOSAL))),
    ("has no parent", proposing(parent=3)),
    ("a proposal's arrays differ", proposing(draft_probs=(1.0,))),
    ("exceeds 256", proposing(tokens=tuple(range(2, 259)), draft_probs=(1 / 257,) * 257)),
    ("repeats a token", proposing(tokens=(2, 2))),
    ("a proposed token is outside", proposing(tokens=(2, 300))),
    ("sum to 1", proposing(draft_probs=(0.5, 0.25))),
    ("sum to 1", proposing(draft_probs=(0.0, 1.0))),
    ("sum to 1", proposing(draft_probs=(math.nan, 1.0))),
    ("more children", proposing(chosen=3)),
    ("also proposed", proposing(tokens=(2, 1))),
    ("was not proposed", proposing(tokens=(4, 3))),
]


@pytest.mark.parametrize(("fault", "tree"), MALFORMED, ids=[fault for fault, _ in MALFORMED])
def test_a_malformed_tree_is_refused_with_its_fault(fault, tree):
    with pytest.raises(ProtocolError, match=fault):
        tree.validate(vocab_size=300, max_nodes=3)
