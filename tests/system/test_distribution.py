"""The joint distribution of whole answers, through the kernels, tree builder and services."""

import asyncio
import math
from dataclasses import replace
from functools import partial
from random import Random
from statistics import fmean

import pytest

from drafter_svc.lookup import index
from drafter_svc.methods import candidates, neural
from drafter_svc.settings import Method, TreeLimits
from drafter_svc.tree.ahead import Ahead
from drafter_svc.tree.calibration import Calibration
from draftwire import AsyncClient, Guide, Request, Sampling, Usage
from draftwire.protocol.speculation import Open
from draftwire.sampling.reference import probabilities
from draftwire.sampling.rules import Rules
from tests.support import drafts
from tests.support.drafts import drafter_for
from tests.support.lockstep import Lockstep, fixed, simulate_a_large_target
from tests.support.models import END, byte_tokenizer, stock_logits
from tests.support.services import running_drafter, running_verifier
from tests.support.statistics import follows
from verifier_svc.settings import Overlap
from verifier_svc.speculation import connection
from verifier_svc.speculation.drafters import DrafterPool

PROMPT, LENGTH, VOCAB, SAMPLES = (0, 3, 1), 5, 4, 3000
LIMITS = fixed(3, 2, min_score=0.05)
PLANNED = TreeLimits(max_depth=3, max_children=2)
FILTERED = Sampling(temperature=1.5, top_k=3, top_p=0.9, min_p=0.1)


@pytest.fixture
def models(zoo):
    small = {"vocab_size": VOCAB, "initializer_range": 0.1, "num_hidden_layers": 1}
    small["eos_token_id"] = END  # a guide needs one, and this is beyond the model's reach
    return zoo.model(**small), zoo.model(**small, noise=0.06)


def joint(target, sampling, shape=lambda logits, answer: logits, answer=(), mass=1.0):
    """Every answer's exact probability, from transformers' logits."""
    if len(answer) == LENGTH:
        return {answer: mass}
    logits = shape(stock_logits(target, PROMPT + answer)[-1].clone(), answer)
    probs = enumerate(probabilities(logits, sampling).tolist())
    branches = (joint(target, sampling, shape, (*answer, t), mass * p) for t, p in probs if p)
    return {outcome: p for branch in branches for outcome, p in branch.items()}


def fits(answers, exact):
    """Tests whole answers, and each pair of neighbours, where a small bias shows sooner."""
    for part in (slice(None), *(slice(start, start + 2) for start in range(LENGTH - 1))):
        marginal = {}
        for answer, p in exact.items():
            marginal[answer[part]] = marginal.get(answer[part], 0) + p
        if not follows([answer[part] for answer in answers], marginal):
            return False
    return True


@pytest.fixture(params=[False, True], ids=["alone", "with-lookup"])
def with_lookup(request, monkeypatch):
    """Within answers this short, lookup must both weigh in and take some trees over."""
    is_sure, were_sure = index.Index.is_sure, []

    def noting(*arguments):
        were_sure.append(is_sure(*arguments))
        return were_sure[-1]

    monkeypatch.setattr(index, "SURE", 0.5)
    monkeypatch.setattr(index, "SURE_TOKENS", 1)
    monkeypatch.setattr(index.Index, "is_sure", noting)
    monkeypatch.setattr(Calibration, "trust", lambda _, hint: hint.chance)
    yield request.param
    if request.param:
        assert 0.1 < fmean(were_sure) < 0.9


@pytest.fixture
def sample(models, monkeypatch):
    # Every sequence drafts from its first step, so that timing cannot move a draw.
    time_to_wait = DrafterPool.time_to_wait

    def until_ready(pool, sequences):
        stages = {state.stage for each in pool.connections for state in each.states.values()}
        return 1 if connection.Stage.PREFILLING in stages else time_to_wait(pool, sequences)

    monkeypatch.setattr(DrafterPool, "time_to_wait", until_ready)

    async def run(samplings, *, right_rule=True, with_lookup=False, planned=False, **options):
        limits, overlap = (PLANNED, Overlap.ON) if planned else (LIMITS, Overlap.OFF)
        requests = [Request(PROMPT, max_tokens=LENGTH, sampling=s, **options) for s in samplings]
        async with (
            running_verifier(models[0], overlap=overlap) as ports,
            running_drafter(models[1], ports["--draft-port"], limits, with_lookup=with_lookup),
            AsyncClient(ports["--port"]) as client,
        ):
            results = []
            for start in range(0, len(requests), 50):
                results += await asyncio.gather(*map(client.generate, requests[start : start + 50]))
        usage = sum((result.usage for result in results), Usage())
        assert usage.drafted_steps >= len(requests)
        assert bool(usage.accepted_prediction_tokens) == ("prediction" in options)
        if right_rule:  # passing shows little unless both outcomes are common
            assert 0.2 < usage.accepted_tokens / usage.draft_tokens < 0.8
        return [result.token_ids for result in results]

    return run


@pytest.mark.parametrize("sampling", [Sampling(), FILTERED], ids=["unfiltered", "filtered"])
async def test_rejection_sampling_gives_the_targets_distribution(models, sample, sampling):
    assert fits(await sample([sampling] * SAMPLES), joint(models[0], sampling))


async def test_it_does_so_with_the_planner_and_batches_that_alternate(models, sample, monkeypatch):
    simulate_a_large_target(monkeypatch)
    assert fits(await sample([Sampling()] * SAMPLES, planned=True), joint(models[0], Sampling()))


def test_it_does_so_with_the_planner_and_trees_drafted_ahead(models, monkeypatch, with_lookup):
    simulate_a_large_target(monkeypatch)
    pair = Lockstep(models[0], overlap=True)
    pair.attach(drafter_for(*models, PLANNED, with_lookup=with_lookup), planned=True)
    pair.dawdling, request = Random(0), Request(PROMPT, max_tokens=LENGTH, profile=True)
    was_sent, tree_for = [], Ahead.tree_for

    def noting(ahead, verdict):
        done, tree = ahead.done, tree_for(ahead, verdict)
        was_sent.extend([] if tree is None else [done])
        return tree

    monkeypatch.setattr(Ahead, "tree_for", noting)
    results = [pair.run(request)[0] for _ in range(SAMPLES)]
    assert len(was_sent) > SAMPLES / 5
    # A tree that is finished after its verdict saves no round trip, and is no hit.
    hits = sum(each.steps[-1].profile.early_steps for each in results)
    assert len(was_sent) > sum(was_sent) == hits > 0
    assert fits([each.tokens for each in results], joint(models[0], Sampling()))


@pytest.mark.parametrize(
    "make",
    [partial(drafts.dflash2, top_k=3), partial(drafts.dspark, kind="rnn")],
    ids=["dflash2", "dspark"],
)
def test_it_does_so_with_heads_that_condition_a_slot_on_its_path(models, make):
    head = make(models[0], layers={"vocab_size": VOCAB}, aux_layers=(1,), mask_token_id=0)
    pair, sampling = Lockstep(models[0]), Sampling(temperature=1.5)
    pair.attach(drafter_for(models[0], head, LIMITS))
    request = Request(PROMPT, max_tokens=LENGTH, sampling=sampling)
    results = [each for _ in range(SAMPLES // 100) for each in pair.run(*[request] * 50)]
    usage = sum((each.usage for each in results), Usage())
    assert usage.drafted_steps >= len(results)
    assert 0.2 < usage.accepted_tokens / usage.draft_tokens < 0.8
    assert fits([each.tokens for each in results], joint(models[0], sampling))


async def test_rejection_sampling_from_a_cut_proposal_does_too(
    models, sample, monkeypatch, with_lookup
):
    monkeypatch.setattr(neural, "PROPOSAL_TOKENS", 2)
    answers = await sample([Sampling()] * SAMPLES, with_lookup=with_lookup)
    assert fits(answers, joint(models[0], Sampling()))


async def test_a_prediction_draws_no_answer_towards_it(models, sample):
    prediction = byte_tokenizer().decode([1, 1, 0, 3, 2])
    answers = await sample([Sampling()] * SAMPLES, with_lookup=True, prediction=prediction)
    assert fits(answers, joint(models[0], Sampling()))


async def test_rejection_sampling_under_penalties_and_a_grammar_does_too(
    models, sample, monkeypatch
):
    def shape(logits, answer):
        logits[2] += 0.5
        for token in answer:
            logits[token] -= 0.7
        if answer[-1:] == (2,):
            logits[2:] = -math.inf
        return logits

    # The drafter is left in the dark, so that it draws forbidden tokens too.
    monkeypatch.setattr(connection, "Open", unguided_open)
    sampling, guide = (
        Sampling(logit_bias={2: 0.5}, frequency_penalty=0.7),
        Guide(regex='([!"$]|#[!"])*'),
    )
    assert fits(await sample([sampling] * SAMPLES, guide=guide), joint(models[0], sampling, shape))


def unguided_open(*fields):
    return replace(opened := Open(*fields), rules=Rules(sampling=opened.rules.sampling))


async def test_shared_noise_gives_the_targets_distribution_over_seeds(models, sample):
    answers = await sample([replace(FILTERED, seed=seed) for seed in range(SAMPLES)])
    assert fits(answers, joint(models[0], FILTERED))


def top_k_tested_as_drawn(candidates):
    return candidates._replace(tokens=list(candidates.drawn_from))


def scored_by_their_own_tokens(candidates):
    return candidates._replace(
        chances=[candidates.drawn_from[token] for token in candidates.tokens]
    )


@pytest.mark.parametrize("mistake", [top_k_tested_as_drawn, scored_by_their_own_tokens])
async def test_a_wrongly_built_tree_fails_the_same_test(models, sample, monkeypatch, mistake):
    original = candidates._drawn
    monkeypatch.setattr(candidates, "_drawn", lambda *arguments: mistake(original(*arguments)))
    answers = await sample([Sampling()] * SAMPLES, right_rule=False)
    assert not fits(answers, joint(models[0], Sampling()))


def by_method(zoo, target, method, samplings):
    """A translated draft has other ids for the target's four tokens, and two for pairs of them."""
    pieces = "$", '"', "#", "!", '!"', "$$"
    stranger = zoo.model(vocab_size=len(pieces), initializer_range=0.1, chat=(("first", pieces),))
    draft, asked = (target, Method.SELF) if method == "self" else (stranger, None)
    pair, requests = (
        Lockstep(target),
        [Request(PROMPT, max_tokens=LENGTH, sampling=e) for e in samplings],
    )
    pair.attach(drafter_for(target, draft, LIMITS, method=asked))
    results = [e for at in range(0, len(requests), 50) for e in pair.run(*requests[at : at + 50])]
    usage = sum((each.usage for each in results), Usage())
    assert usage.drafted_steps >= len(results)
    return [each.tokens for each in results], usage.accepted_tokens / usage.draft_tokens


@pytest.mark.parametrize("is_seeded", [False, True], ids=["unseeded", "seeded"])
@pytest.mark.parametrize("method", ["self", "translated"])
def test_a_copy_in_4_bits_and_a_translated_draft_give_it_too(zoo, models, method, is_seeded):
    samplings = [replace(FILTERED, seed=e if is_seeded else None) for e in range(SAMPLES)]
    answers, accepted = by_method(zoo, models[0], method, samplings)
    assert 0.1 < accepted < 0.9
    assert fits(answers, joint(models[0], FILTERED))


@pytest.mark.parametrize("mistake", [top_k_tested_as_drawn, scored_by_their_own_tokens])
def test_a_copy_in_4_bits_with_a_wrongly_built_tree_fails_it(zoo, models, monkeypatch, mistake):
    original = candidates._drawn
    monkeypatch.setattr(candidates, "_drawn", lambda *arguments: mistake(original(*arguments)))
    answers, _ = by_method(zoo, models[0], "self", [Sampling()] * SAMPLES)
    assert not fits(answers, joint(models[0], Sampling()))


def test_translated_guesses_that_are_tested_as_drawn_fail_it(zoo, models, monkeypatch):
    def as_drawn(*arguments, **options):
        chosen = candidates.candidates_from(*arguments, **options)
        return [e._replace(drawn_from=dict(zip(e.tokens, e.chances, strict=True))) for e in chosen]

    monkeypatch.setattr(neural, "candidates_from", as_drawn)
    answers, _ = by_method(zoo, models[0], "translated", [Sampling()] * SAMPLES)
    assert not fits(answers, joint(models[0], Sampling()))


async def test_unseeded_answers_repeat_when_the_services_generators_are_fixed(sample):
    first, second = [sorted(await sample([Sampling()] * 100)) for _ in range(2)]
    assert first == second
