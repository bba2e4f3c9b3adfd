from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafter_svc.lookup import automaton
from drafter_svc.lookup.automaton import Automaton
from drafter_svc.methods import lookup
from drafter_svc.settings import LookupSettings, Method
from draftwire import Guide, Request, Sampling
from tests.support.drafts import drafter_for
from tests.support.lockstep import Lockstep, fixed, greedy, record_passes
from tests.support.models import END, byte_tokenizer

TOKENS = st.lists(st.integers(0, 2), max_size=60)


def followers(tokens, text, longest):
    """The longest end of `text` that something follows in `tokens`, and each follower's places."""
    for length in reversed(range(min(longest, len(text)) + 1)):
        end = text[len(text) - length :]
        places = [at for at in range(length, len(tokens)) if tokens[at - length : at] == end]
        if places:
            return length, places
    return 0, []


@given(TOKENS, TOKENS.map(lambda path: path[:4]), st.integers(1, 3), st.integers(0, 6))
def test_guesses_are_those_of_a_search_through_the_text(tokens, path, shortest, more):
    index = Automaton(LookupSettings(shortest, shortest + more))
    index.extend(tokens)
    length, places = followers(tokens, tokens + path, shortest + more)
    counts = Counter(tokens[at] for at in reversed(places)) if length >= shortest else Counter()
    chances = index.candidates(path, 3)
    assert index.match(path).length == length
    assert [*chances] == [token for token, _ in counts.most_common()]  # the latest wins a tie
    assert len({round(chances[token] / counts[token], 9) for token in counts}) <= 1
    assert sum(chances.values()) < 1


@pytest.mark.parametrize("period", [1, 2, 1000])
def test_a_token_costs_the_same_however_long_the_text(monkeypatch, period):
    visits = Counter()

    class Counted(automaton.State):
        def __getattribute__(self, name):
            visits[size] += name == "link"
            return super().__getattribute__(name)

    monkeypatch.setattr(automaton, "State", Counted)
    for size in (2000, 8000):
        Automaton(LookupSettings()).extend(n % period for n in range(size))
    assert visits[8000] < 6 * visits[2000]


@pytest.fixture
def copying(zoo):
    """Runs a request whose answer is forced to repeat part of its prompt, and gives the usage."""
    target, text = zoo.model(eos_token_id=END), "Pack my box with five dozen liquor jugs"

    def run(drafter, times=1):
        pair = Lockstep(target)
        pair.attach(drafter, max_nodes=4)
        prompt = byte_tokenizer().encode(f"{text}. Again: ")
        [result] = pair.run(Request(prompt, guide=Guide(choice=[text * times])))
        assert result.text == text * times
        return result.usage

    return run


@pytest.mark.parametrize("method", [Method.SUFFIX, Method.NGRAM])
def test_lookup_follows_a_repeat_of_the_prompt(zoo, copying, method):
    assert (
        copying(
            drafter_for(zoo.target, method=method, limits=fixed(4, 2, min_score=0.1))
        ).acceptance_length
        > 3
    )


def test_a_long_match_spares_the_draft_model_all_but_a_few_passes(zoo, copying):
    passes = {}
    for with_lookup in (False, True):
        drafter = drafter_for(
            zoo.target, zoo.draft, fixed(4, 2, min_score=0.1), with_lookup=with_lookup
        )
        passes[with_lookup] = record_passes(drafter.model.model if with_lookup else drafter.model)
        assert copying(drafter, times=6).acceptance_length > 4
    assert len(passes[True]) < len(passes[False]) / 4
    assert max(map(max, passes[True][1:])) <= lookup.MOST_SKIPPED + 6


def test_the_draft_model_works_on_until_lookup_may_take_over(zoo, copying):
    late = LookupSettings(min_match=30)
    usage = copying(drafter_for(zoo.target, zoo.draft, with_lookup=True, lookup=late))
    assert usage.drafted_steps == usage.steps - 1


def test_lookup_may_guess_a_token_that_the_draft_model_lacks(zoo):
    pair, sampling = Lockstep(target := zoo.model(vocab_size=320)), Sampling(logit_bias={300: 100})
    pair.attach(drafter_for(target, zoo.draft, with_lookup=True))
    [result] = pair.run(Request([300] * 8, max_tokens=6, sampling=sampling))
    assert (result.tokens, result.usage.accepted_tokens) == ((300,) * 6, 3)


def test_short_matches_join_the_draft_models_tree(zoo, monkeypatch):
    monkeypatch.setattr("drafter_svc.lookup.index.SURE", 2)
    target, stranger = zoo.model(initializer_range=0.01), zoo.model(noise=1.0)
    lengths = []
    for with_lookup in (False, True):
        pair = Lockstep(target)  # which soon repeats itself
        pair.attach(drafter_for(target, stranger, with_lookup=with_lookup))
        lengths.append(pair.run(greedy([1, 2, 3], 150))[0].usage.acceptance_length)
    assert lengths[0] < 1.2 < 2 < lengths[1]


def test_lookup_that_is_always_wrong_takes_nothing_from_a_good_draft(zoo):
    """The prompt has every pair of the answer's tokens, followed by a token that never comes."""
    target, steps = zoo.model(max_position_embeddings=2048), []
    tokens, sampling = range(8), Sampling(seed=0, logit_bias=dict.fromkeys(range(8), 30))
    prompt = [each for a in tokens for b in tokens for each in (a, b, 200)] * 3
    for with_lookup in (False, True):
        pair = Lockstep(target)
        pair.attach(drafter_for(target, target, fixed(4, 1), with_lookup=with_lookup), max_nodes=4)
        steps.append(pair.run(Request(prompt, max_tokens=300, sampling=sampling))[0].usage.steps)
    assert steps[1] <= 1.05 * steps[0]
