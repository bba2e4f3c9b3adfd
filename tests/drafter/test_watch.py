"""The warning for a head that is almost never right."""

from dataclasses import replace

import pytest

from drafter_svc.engine.watch import LEAST_STEPS, HeadWatch
from drafter_svc.lookup.index import Source
from drafter_svc.tree.builder import Candidates, Hint
from draftwire import Guide, Sampling
from draftwire.sampling.rules import Rules
from tests.support import drafts
from tests.support.lockstep import GREEDY, Lockstep, fixed, greedy

OWN, SOURCE, USUAL = Candidates([1, 2], [0.5, 0.2]), next(iter(Source)), Rules(sampling=GREEDY)
HINTED = Candidates([2, 1], [0.5, 0.2], hint=Hint(SOURCE, 2, 0.9, 0.1, is_disputed=True))


@pytest.mark.parametrize(
    ("candidates", "rules", "tokens", "warnings"),
    [
        pytest.param(OWN, USUAL, [1] + [2] * 39, 1, id="right-once-in-40"),
        pytest.param(OWN, USUAL, [2] * 60 + [1] * 10, 0, id="weak-and-slow-to-start"),
        pytest.param(HINTED, USUAL, [2], 1, id="only-lookup-is-right"),
        pytest.param(HINTED, USUAL, [1], 0, id="only-lookup-is-wrong"),
        pytest.param(OWN._replace(source=SOURCE), USUAL, [2], 0, id="lookups-own-trees"),
        pytest.param(OWN, Rules(sampling=Sampling(temperature=2)), [2], 0, id="hot-sampling"),
        pytest.param(OWN, replace(USUAL, guide=Guide(regex="a")), [2], 0, id="guided"),
    ],
)
def test_only_the_heads_own_misses_count(caplog, candidates, rules, tokens, warnings):
    watch = HeadWatch()
    for token in tokens * 3 * LEAST_STEPS:
        watch.note(candidates, rules, token)
    assert len(caplog.records) == warnings


@pytest.mark.parametrize(("method", "warnings"), [("eagle3-with-lookup", 1), ("pard", 0)])
def test_an_untrained_head_earns_one_warning_and_a_whole_model_none(zoo, caplog, method, warnings):
    target, ways = drafts.family(zoo)
    pair = Lockstep(target)
    pair.attach(drafts.drafter_for(target, **ways[method], limits=fixed(1, 1)))
    pair.run(*(greedy((each,), 20, ignore_eos=True) for each in range(LEAST_STEPS // 6)))
    assert caplog.text.count("another target or fine-tune") == warnings
