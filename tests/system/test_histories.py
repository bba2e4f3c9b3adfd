"""Random histories of requests, verdicts, cancellations and drafter changes, on scarce pages."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drafter_svc.methods.copy import CopyDrafter
from drafter_svc.methods.model import ModelDrafter
from drafter_svc.methods.translated import TranslatedDrafter
from draftwire import Request, Sampling
from draftwire.cache.pages import PageTable
from draftwire.cache.span import NO_STATE
from draftwire.models.runner import ModelRunner
from draftwire.sampling.tree import ROOT
from draftwire.settings import ModelSettings
from tests.support.lockstep import Lockstep, UnrulyDrafter, fixed, greedy
from tests.support.models import SPECIAL_CACHES, is_all_returned, pools_of, scarce_pool

CONTEXT = 80
FAVOURED = dict.fromkeys((1, 2, 40, 130), 50)
SAMPLINGS = [Sampling(temperature=0), Sampling(seed=3, top_p=0.9), Sampling(temperature=0.5)]


class Audited:
    """Checks that every root's final states are those of a fresh prefill of its sequence."""

    tolerance = 0

    def __init__(self, name, **options):
        self.runner, self.fresh = (
            ModelRunner(ModelSettings(name, max_context=CONTEXT, prefix_cache=cached, **options))
            for cached in (True, False)
        )
        self._states, self.runner.states = self.runner.states, self._audit
        self.holders = dict  # gives the tokens of each live page table
        self.checked = 0

    def _audit(self, spans):
        states = self._states(spans)
        tokens_of = {tuple(table.pages): tokens for table, tokens in self.holders().items()}
        for span, rows in zip(spans, states.split([s.logit_rows for s in spans]), strict=True):
            if span.logit_rows > len(span.branches):
                table, tokens = PageTable(self.fresh.pool), tokens_of[span.pages]
                table.reserve(len(tokens))
                fresh = self.fresh.states([table.extend(tokens, logit_rows=1)])
                table.release()
                torch.testing.assert_close(rows[:1], fresh, atol=self.tolerance, rtol=0)
                self.checked += 1
        return states

    def assert_each_page_is_accounted_for(self):
        tables, pools = self.holders(), pools_of(self.runner.pool)
        windows = [each.window for each in tables if each.window]
        pages = [
            [page for table in tables for page in table.pages],
            [page for each in windows for page in each.pages[each.first :]],
        ]
        if len(pools) == 3:
            pages.append([each.state for each in windows if each.state != NO_STATE])
            pages[-1] += [each.written[0] for each in windows if each.written]
            assert pools[2].claimed == sum(each.claim for each in windows) <= pools[2].size
        for pool, held in zip(pools, map(Counter, pages), strict=False):
            assert [held[page] for page in range(pool.size)] == pool.holders
            assert sorted([*held, *pool.free, *pool.idle]) == list(range(pool.size))


def pair_of(zoo, family, method="model"):
    target = zoo.model(family)
    if method == "self":
        return Audited(target), Audited(target, bits=4)
    if method == "copy":  # not rounded, so the target's KV is its own but for bf16
        (draft := Audited(target)).tolerance = 0.1
        return Audited(target), draft
    draft = zoo.stranger(family) if method == "translated" else zoo.model(family, noise=0.02)
    return Audited(target), Audited(draft)


class Steered:
    """Makes a model follow a script, and keeps the true logits of the rows that it goes through."""

    def __init__(self, runner, script):
        self.accepted, self._script, self._sampler = [], script, runner.backend.sampler
        runner.backend.sampler = self

    def verify(self, logits, trees, draws, roots):
        [tree], [draw], steered = trees, draws, torch.zeros_like(logits)
        for row, path in enumerate(tree.token_paths()):
            steered[row, self._script[draw.position + len(path)]] = 1
        [outcome] = outcomes = self._sampler.verify(steered, trees, draws, roots)
        self.accepted += logits[[1 + node for node in (ROOT, *outcome.path)]]
        return outcomes


class History:
    def __init__(self, target, draft, rng):
        self.rng, self.results, self.cancelled = rng, [], []
        limits = fixed(rng.randint(1, 4), rng.randint(1, 4), rng.randint(1, 12))
        for runner in (target.runner, draft.runner):
            runner.pool = scarce_pool(runner, rng, rng.randint(5, 14), CONTEXT)
        target.runner.prefill_chunk = rng.choice([3, 16, 64])
        self.pair = Lockstep(target.runner, max_batch=4, overlap=rng.random() < 0.5)
        draft.runner.prefill_chunk = rng.choice([3, 16, 64])
        # A translated draft is right only where a few tokens are favoured.
        own, self._bias = target.runner.checkpoint, {}
        if draft.tolerance:
            method = CopyDrafter(draft.runner, limits)
        elif own.tokenizer_fingerprint == draft.runner.checkpoint.tokenizer_fingerprint:
            method = ModelDrafter(draft.runner, limits)
        else:
            method, self._bias = TranslatedDrafter(draft.runner, limits, own), FAVOURED
        self.attach = lambda: self.pair.attach(method, max_nodes=limits.nodes)
        self.drafter = self.attach()
        target.holders = lambda: {s.table: s.tokens for s in self.pair.engine.scheduler.running}
        draft.holders = lambda: {
            state.table: method.tokens_of(s) for s, state in method._states.items()
        }

    def submit(self):
        prompt = self.rng.choices(range(259), k=self.rng.randint(1, 40))
        if self.results and self.rng.random() < 0.5:  # as the next turn of a chat
            earlier = self.rng.choice(self.results)[1].sequence.tokens
            prompt = (earlier + prompt)[: self.rng.randint(1, CONTEXT - 1)]
        length, sampling = self.rng.randint(1, 50), self.rng.choice(SAMPLINGS)
        request = Request(
            prompt, max_tokens=length, sampling=replace(sampling, logit_bias=self._bias)
        )
        self.results.append((request, self.pair.submit(request)))

    def cancel(self):
        if self.results:
            _, result = self.results.pop(self.rng.randrange(len(self.results)))
            self.cancelled.append(not result.sequence.ended)
            self.pair.engine.scheduler.end(result.sequence)

    def reconnect(self):
        self.drafter.leave()
        self.drafter = self.attach()

    def act(self):
        drafter = self.drafter
        weights = {self.submit: 4, self.cancel: 2, self.reconnect: 1, self.pair.step: 20}
        steps = (self.pair.loop.step, drafter.listen, drafter.engine.work, drafter.answer)
        weights |= dict.fromkeys(steps, 8)
        self.rng.choices(list(weights), list(weights.values()))[0]()


@pytest.mark.parametrize(
    ("family", "method", "examples"),
    [
        ("llama", "model", 60),
        *((each, "model", 20 if each == "qwen3_5_text" else 6) for each in SPECIAL_CACHES),
        ("llama", "self", 30),
        ("llama", "copy", 40),
        ("llama", "translated", 20),
        ("qwen3_5_text", "translated", 6),
    ],
)
def test_no_page_leaks_and_rollback_leaves_the_logits_of_a_fresh_prefill(
    zoo, family, method, examples
):
    (target, draft), seen = pair_of(zoo, family, method), Counter()

    @settings(max_examples=examples)
    @given(st.integers())
    def check(seed):
        history = History(target, draft, random.Random(seed))
        for _ in range(120):
            history.act()
            target.assert_each_page_is_accounted_for()
            draft.assert_each_page_is_accounted_for()
            seen["preempted"] += any(s.usage.steps for s in history.pair.engine.scheduler.waiting)
            seen["declined"] += sum(map(len, history.drafter.connection.declined.values()))
        history.pair.run()
        assert all(is_all_returned(each.runner.pool) for each in (target, draft))
        assert [*history.pair.loop.drafters.connections] == [history.drafter.connection]

        seen["cancelled"] += sum(history.cancelled)
        for request, result in history.results:
            assert len(result.tokens) == min(request.max_tokens, CONTEXT - len(request.prompt))
            seen["accepted"] += result.usage.accepted_tokens
            seen["cached"] += result.usage.cached_tokens
            seen["rejected"] += result.usage.draft_tokens - result.usage.accepted_tokens
            if request.sampling.repeatable:
                assert result.tokens == Lockstep(target.fresh).run(request)[0].tokens

    check()
    assert min(*seen.values(), target.checked, draft.checked) > (20 if family == "llama" else 5), (
        seen
    )


@pytest.mark.parametrize("family", SPECIAL_CACHES)
def test_nothing_drifts_over_an_answer_of_2000_tokens(zoo, family):
    """Half of a tree's nodes are wrong, and the sequence is preempted on its way."""
    name, request = zoo.model(family), greedy([3, 1, 4], 2000, ignore_eos=True)
    pair, fresh = (Lockstep(name, max_batch=1, prefix_cache=each) for each in (True, False))
    script = random.Random(0).choices(range(256), k=2003)
    steered = Steered(pair.target, script)
    pair.attach(UnrulyDrafter(script), max_nodes=24)
    answer = pair.submit(request)
    for step in count():
        pair.engine.scheduler.set_paused([answer.sequence], step % 40 in (37, 38))
        if not pair.step() and answer.sequence.ended:
            break
    assert answer.sequence.preempted
    assert answer.tokens == tuple(script[3:])
    assert answer.usage.accepted_tokens > 1800

    table, tokens, rows = PageTable(fresh.target.pool), answer.sequence.tokens[:-1], []
    for start in range(0, len(tokens), 250):
        chunk = tokens[start : start + 250]
        assert table.reserve(start + len(chunk))
        rows += fresh.target.forward([table.extend(chunk, logit_rows=len(chunk))])
    assert torch.equal(torch.stack(steered.accepted), torch.stack(rows[2:]))


@pytest.mark.parametrize("side", ["target", "draft"])
def test_the_audit_notices_a_rollback_that_moves_nothing(zoo, side):
    models = dict(zip(("target", "draft"), pair_of(zoo, "llama"), strict=True))
    models[side].runner.move = lambda paths: None

    def play():
        for seed in range(20):
            history = History(*models.values(), random.Random(seed))
            for _ in range(120):
                history.act()

    with pytest.raises(AssertionError, match="equal"):
        play()
