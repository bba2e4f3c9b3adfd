"""A draft that is miswired gives the right text, and loses only acceptance. These notice.

Budgets and generators are fixed, and both engines take turns in one thread, so a figure does not
depend on the machine's speed.
"""

import json
import os
from functools import cache, cached_property

import pytest
import torch

from drafter_svc.engine import watch
from drafter_svc.settings import NGRAM, Method
from draftwire import Message, Request, Sampling, Usage
from draftwire.backends.cpu import native
from draftwire.cache.pages import PageTable
from draftwire.cache.span import addresses
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings
from tests.baselines import checker, trained
from tests.support.drafts import drafter_for
from tests.support.eagle3.answers import answers
from tests.support.eagle3.training import first_guesses, served_share
from tests.support.lockstep import Lockstep, fixed
from tests.support.models import stock
from verifier_svc.api.prompts import encode_prompt

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SHAPES = {"chain": fixed(3, 1), "tree": fixed(3, 2, 5)}
SAMPLINGS = {"greedy": Sampling(temperature=0), "sampled": Sampling(temperature=0.7)}
SEEDED = Sampling(temperature=0.7, seed=0)
NOTICE = "The ferry leaves the north pier at nine, and the ferry returns to the north pier at five."
QUESTIONS = ["Why do leaves fall in autumn?", "Write a Python function that sums a list."]
# A copy's answers take so few steps that, with only those, one step would be 7% of its figure.
MORE_QUESTIONS = [
    "How does a fridge work?",
    "Describe Lisbon.",
    "Plan a picnic.",
    "What is a prime?",
]
EDITS = [
    f"Repeat this notice word for word: {NOTICE}",
    "Add type hints to this code:\ndef area(width, height):\n    return width * height",
]
METHODS = ["model", "model-with-lookup", "suffix", "ngram", "eagle3", "mtp", "pard", "dflash"]
METHODS += ["dflash2", "dspark"]
CASES = [f"{method}-{shape}-{kind}" for method in METHODS for shape in SHAPES for kind in SAMPLINGS]
CASES = [case for case in CASES if not case.startswith("model-with-lookup-chain")]
CASES += [
    f"{method}-{way}"
    for method in ("mtp-qwen3.5", "mtp-deepseek", "translated")
    for way in ("chain-greedy", "tree-sampled")
]
# The builds round a draft's inputs a little differently, which would change an unseeded answer.
CASES += [
    f"{e}-{way}" for e in ("model-rounded", "self") for way in ("chain-greedy", "tree-seeded")
]


class Bench:
    def __init__(self, zoo):
        self._beside, self.runner = zoo.target, cache(lambda name: ModelRunner(ModelSettings(name)))
        self.setup = cache(self._setup)

    @cached_property
    def tiny(self):
        return trained.language_model(self._beside, "llama")

    @cached_property
    def eagle3(self):
        return trained.eagle3(self.tiny)

    def _setup(self, method):
        """The target, the arguments of `drafter_for`, and the prompts."""
        if method in ("suffix", "ngram"):
            lookup = {"lookup": NGRAM} if method == "ngram" else {}
            return SMALL, {"method": Method(method), **lookup}, self._chats(SMALL, EDITS)
        if method.startswith("model"):
            options = {
                "with_lookup": method.endswith("lookup"),
                "rounds": method.endswith("rounded"),
            }
            prompts = self._chats(LARGER, EDITS if options["with_lookup"] else QUESTIONS)
            return LARGER, {"draft": SMALL, **options}, prompts
        if method == "self":
            prompts = self._chats(LARGER, QUESTIONS + MORE_QUESTIONS)
            return LARGER, {"draft": LARGER, "method": Method.SELF}, prompts
        if method == "translated":
            return (
                SMALL,
                {"draft": "openai-community/gpt2"},
                self._chats(SMALL, QUESTIONS[:1] + EDITS),
            )
        prompts = trained.texts(40, "held out", 12).tolist()
        if method.startswith("mtp"):
            return (name := trained.mtp(self._beside, method)), {"draft": name}, prompts
        if method in ("eagle3", "pard"):
            draft = self.eagle3[0] if method == "eagle3" else trained.pard(self.tiny)
        else:
            draft = trained.block_head(self.tiny, method)
        return self.tiny, {"draft": draft}, prompts

    def _chats(self, target, questions):
        tokenizer, limits = self.runner(target).checkpoint.tokenizer, {"max_context": 200}
        chats = [[Message("user", question)] for question in questions]
        return [encode_prompt(each, tokenizer, vocab_size=10**6, **limits) for each in chats]

    def usage(self, method, limits, sampling, damage=lambda drafter: None):
        target, options, prompts = self.setup(method)
        pair, drafter = Lockstep(self.runner(target)), drafter_for(target, limits=limits, **options)
        damage(drafter)
        pair.attach(drafter, max_nodes=limits.nodes)
        # With one chunk for all, no case depends on what an earlier one left in the cache.
        pair.engine.scheduler._prefill_chunk = 1000
        results = pair.run(*(Request(each, max_tokens=26, sampling=sampling) for each in prompts))
        return sum((each.usage for each in results), Usage())

    def measure(self, case, **options):
        method, shape, kind = case.rsplit("-", 2)
        return self.usage(method, SHAPES[shape], SAMPLINGS.get(kind, SEEDED), **options)


@pytest.fixture(scope="module")
def bench(zoo):
    with pytest.MonkeyPatch.context() as patch:
        if build := os.environ.get("ACCEPTANCE_BUILD"):
            patch.setattr(native, "kernels", native.load(build))
        torch.set_num_threads(1)
        yield Bench(zoo)


def id_of(case):
    return f"tests/baselines/test_acceptance.py::test_acceptance_length[{case}]"


@pytest.mark.parametrize("case", CASES)
def test_acceptance_length(bench, case, request, caplog):
    usage = bench.measure(case)
    measured = usage.acceptance_length
    assert not [each for each in caplog.records if each.name == watch.__name__]
    # The figure passes over steps with no tree, which a model should leave only at either end.
    if not case.startswith(("suffix", "ngram")):
        assert usage.steps - usage.drafted_steps <= 2 * len(bench.setup(case.rsplit("-", 2)[0])[2])
    if record := os.environ.get("ACCEPTANCE_RECORD"):  # for regenerate.py, which then checks them
        with open(record, "a") as file:
            print(json.dumps([request.node.nodeid, measured]), file=file)
    else:
        checker.check(checker.read(), request.node.nodeid, measured)


def test_every_baseline_has_its_test():
    checker.check_owners(checker.read(), map(id_of, CASES))


def keep_the_wrong_slots(drafter):
    """Accepted nodes get the KV of the slot before their own."""
    rollback = drafter.rollback

    def keep(table, path):
        stale = addresses([(table.pages, range(table.length, table.length + len(path)))]).tolist()
        real_keep(table, path)
        return [(max(0, address - 1), address) for address in stale]

    def broken(sequence, path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PageTable, "keep", keep)
            rollback(sequence, path)

    real_keep, drafter.rollback = PageTable.keep, broken


def keep_a_guessed_row(drafter):
    """The first node's row stays, so the features that follow do not fit on."""

    def broken(sequence, path):
        table = drafter.table(sequence)
        table.keep((0,) if table._nodes and path else ())

    drafter.rollback = broken


@pytest.mark.parametrize(
    ("case", "damage"),
    [("model-chain-greedy", keep_the_wrong_slots), ("eagle3-tree-greedy", keep_a_guessed_row)],
    ids=["model", "eagle3"],
)
def test_a_broken_rollback_trips_its_baseline(bench, case, damage):
    measured = bench.measure(case, damage=damage).acceptance_length
    with pytest.raises(AssertionError, match="acceptance fell"):
        checker.check(checker.read(), id_of(case), measured)


@pytest.mark.parametrize("case", ["dflash2-chain-greedy", "dspark-chain-greedy"])
def test_conditioning_every_slot_on_the_root_trips_its_baseline(bench, case):
    def damage(drafter):
        states = drafter.states
        drafter.states = lambda parents: states([(e, (e.tokens[-1],) * len(p)) for e, p in parents])

    measured = bench.measure(case, damage=damage).acceptance_length
    with pytest.raises(AssertionError, match="acceptance fell"):
        checker.check(checker.read(), id_of(case), measured)


def test_served_first_tokens_agree_with_the_trainers_own_figure(bench):
    prompts, options = bench.setup("eagle3")[2], {"samples": 1, "temperature": 0, "max_tokens": 26}
    own = answers(stock(bench.tiny), prompts, trained.AUX_IDS, **options)
    expected = served_share([first_guesses(bench.eagle3[1], each) for each in own], max_tokens=26)
    usage = bench.usage("eagle3", fixed(1, 1), SAMPLINGS["greedy"])
    assert usage.acceptance_length - 1 == pytest.approx(expected, abs=0.01)
    assert 0.5 < expected < 1
