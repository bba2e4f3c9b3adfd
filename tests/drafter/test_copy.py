"""`self` takes the target's KV. A wrong KV gives the right text too, so these look at the KV."""

import pytest
import torch

from drafter_svc.methods.copy import CopyDrafter
from drafter_svc.settings import Method
from draftwire import Request, Sampling
from draftwire.cache.pages import PageTable
from draftwire.errors import ProtocolError
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Features
from draftwire.settings import ModelSettings
from tests.support.drafts import drafter_for
from tests.support.lockstep import FULL_TREES, Lockstep, fixed, greedy, record_passes
from tests.support.models import stock_greedy
from verifier_svc.speculation import feed

CHAIN, CHUNK = fixed(4, 1), 8
PROMPT = tuple(range(7, 77))


def pair_of(target, draft=None, limits=CHAIN, **options):
    drafter = drafter_for(
        target, draft or target, limits, method=Method.SELF, model={"prefill_chunk": CHUNK}
    )
    pair = Lockstep(target, **options)
    pair.attach(drafter, max_nodes=limits.nodes)
    return pair, drafter, record_passes(drafter.model)


def kv_of(runner, table, length):
    return runner.executor.kv_rows.read([(table.pages, range(length))])


def rows_in(passes):
    return sum(map(sum, passes))


@pytest.fixture
def sent(monkeypatch):
    """The first position of each Features."""
    starts, take = [], CopyDrafter.take_features
    monkeypatch.setattr(CopyDrafter, "take_features", lambda *e: starts.append(e[2]) or take(*e))
    return starts


@pytest.mark.parametrize("encoded", [True, False], ids=["streamed", "in-process"])
@pytest.mark.parametrize("chunk_bytes", [1, 2**20], ids=["row-by-row", "whole"])
def test_each_tree_is_drafted_over_the_targets_own_kv(zoo, monkeypatch, encoded, chunk_bytes):
    monkeypatch.setattr(feed, "CHUNK_BYTES", chunk_bytes)
    pair, drafter, passes = pair_of(
        zoo.target, limits=FULL_TREES, encoded=encoded, prefill_chunk=32
    )
    answer, compared = pair.submit(greedy(PROMPT, 40)), set()
    while pair.step():
        for own in pair.attached[0].session.sequences.values():
            if own.tree:
                ours = kv_of(drafter.model, drafter.table(own), length := len(own.tokens) - 1)
                assert torch.equal(ours, kv_of(pair.target, answer.sequence.table, length))
                compared.add(own.step)
    assert len(compared) == answer.usage.drafted_steps > 5
    assert answer.tokens == stock_greedy(zoo.target, PROMPT, 40)
    assert passes.count([1]) >= len(compared)  # each tree's first pass runs only the root
    assert drafter.held_pages() == 0


def test_it_runs_none_of_the_prompt(zoo):
    pair, _, passes = pair_of(zoo.target)
    [answer] = pair.run(greedy(PROMPT, 30))
    assert passes == [[1]] * answer.usage.draft_tokens
    assert answer.usage.acceptance_length > 2


def test_with_unrounded_weights_every_guess_is_right_also_when_drafted_ahead(zoo):
    drafter = CopyDrafter(ModelRunner(ModelSettings(zoo.target), draft=True), CHAIN)
    pair, sampling = Lockstep(zoo.target, overlap=True), Sampling(temperature=0.05, seed=1)
    pair.attach(drafter, max_nodes=CHAIN.nodes)
    [answer] = pair.run(Request(PROMPT, max_tokens=41, sampling=sampling, profile=True))
    assert answer.usage.acceptance_length == 5
    assert answer.steps[-1].profile.early_steps > 3


@pytest.mark.parametrize("is_lost", [False, True], ids=["cached", "evicted"])
def test_a_prefix_is_sent_once_and_the_copy_makes_it_again_if_it_must(zoo, sent, is_lost):
    pair, drafter, passes = pair_of(zoo.target)
    pair.run(greedy(PROMPT, 10))
    if is_lost:
        table = PageTable(drafter.model.pool)
        assert table.reserve(16 * drafter.model.pool.size)
        table.release()
    del sent[:], passes[:]
    [answer] = pair.run(greedy((*PROMPT, 1), 30))
    assert sent[0] == 64
    assert rows_in(passes) == answer.usage.draft_tokens + 64 * is_lost
    assert answer.usage.acceptance_length > 2


def test_a_cached_prompt_gets_a_tree_as_soon_as_any(zoo):
    pair, _, _ = pair_of(zoo.target)
    pair.run(greedy(PROMPT, 10))
    answer = pair.submit(greedy((*PROMPT, 1), 30))
    while len(answer.steps) < 2:
        pair.step()
    assert answer.usage.drafted_steps == 1


def test_the_samples_of_a_prompt_get_its_kv_once(zoo, monkeypatch):
    monkeypatch.setattr(feed, "PACE_BYTES", 1)
    pair, drafter, passes = pair_of(zoo.target, prefill_chunk=48)
    sizes, take = [], drafter.take_features
    drafter.take_features = lambda *e: sizes.append(len(e[2]) // drafter.kv.row_bytes) or take(*e)
    answers = pair.submit_samples(Request(PROMPT * 3, max_tokens=20, samples=4))
    pair.run()
    assert 3 * len(PROMPT) < sum(sizes) < 3 * len(PROMPT) + 4 * (16 + 20)
    assert rows_in(passes) == sum(each.usage.draft_tokens for each in answers)
    assert all(each.usage.steps - each.usage.drafted_steps <= 3 for each in answers)


def test_a_copy_that_joins_late_gets_the_whole_sequence(zoo, sent):
    pair = Lockstep(zoo.target)
    answer = pair.submit(greedy(PROMPT, 40))
    for _ in range(10):
        pair.step()
    pair.attach(drafter := drafter_for(zoo.target, zoo.target, CHAIN, method=Method.SELF))
    passes = record_passes(drafter.model)
    pair.run()
    assert sent[0] == 0
    assert rows_in(passes) == answer.usage.draft_tokens > 0


@pytest.mark.parametrize("case", ["other weights", "a window"])
def test_it_prefills_for_itself_where_no_kv_can_come(zoo, sent, case):
    target = zoo.model("mistral", sliding_window=16) if case == "a window" else zoo.target
    pair, _, passes = pair_of(target, None if case == "a window" else zoo.draft)
    [answer] = pair.run(greedy(PROMPT, 30))
    assert not sent
    assert rows_in(passes) >= len(PROMPT) + answer.usage.draft_tokens > len(PROMPT)
    assert answer.tokens == stock_greedy(target, PROMPT, 30)


@pytest.mark.parametrize(
    ("draft", "starts", "rows", "fault"),
    [
        ("target", [0], 1.5, "whole rows"),
        ("target", [0, 0], 1, "out of place"),
        ("target", [2**31], 1, "out of place"),
        ("target", [0], 1000, "out of place"),
        ("draft", [0], 1, "not asked for"),
    ],
    ids=["cut", "repeated", "far-ahead", "too-many", "of-other-weights"],
)
def test_kv_that_cannot_be_its_own_is_refused(zoo, draft, starts, rows, fault):
    pair, drafter, _ = pair_of(zoo.target, getattr(zoo, draft))
    pair.submit(greedy(PROMPT, 30))
    pair.step()
    data = bytes(int(rows * drafter.kv.row_bytes))
    with pytest.raises(ProtocolError, match=fault):
        pair.attached[0].session.receive([Features(0, each, data) for each in starts])
