"""Lookup in earlier answers."""

import tracemalloc
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafter_svc.lookup.index import Index
from drafter_svc.lookup.memory import Memory
from drafter_svc.settings import LookupSettings, Method
from tests.support.drafts import drafter_for
from tests.support.lockstep import Lockstep, fixed, greedy

PROMPT, LENGTH = tuple(range(40)), 60
SMALL = LookupSettings(memory=0.01)


def lookup(zoo, **options):
    return drafter_for(zoo.target, method=Method.SUFFIX, limits=fixed(8, 1, 8), **options)


def is_remembered(pair, **options):
    [answer] = pair.run(greedy(PROMPT, LENGTH, **options))
    assert answer.usage.steps <= 8 or answer.usage.steps > 40
    return answer.usage.steps <= 8


@pytest.mark.parametrize("draft", [False, True], ids=["alone", "beside-a-model"])
def test_the_same_request_again_is_drafted_from_the_first_answer(zoo, draft):
    pair, stranger = Lockstep(zoo.target), zoo.model(noise=1.0)
    beside = drafter_for(zoo.target, stranger, fixed(8, 1, 8), with_lookup=True)
    pair.attach(beside if draft else lookup(zoo), max_nodes=8)
    assert [is_remembered(pair) for _ in range(4)] == [False, True, True, True]


def test_answers_are_shared_only_within_one_salt(zoo):
    (pair := Lockstep(zoo.target)).attach(lookup(zoo), max_nodes=8)
    found = [is_remembered(pair, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert found == [False, False, False, True]


@pytest.mark.parametrize("differs", ["address", "model", "neither"])
def test_answers_are_shared_only_within_one_verifier(zoo, differs):
    first, second = Lockstep(zoo.target), Lockstep(zoo.target)
    drafter = first.attach(lookup(zoo), max_nodes=8)
    if differs == "model":
        second.target.checkpoint.name = "another"
    second.share(drafter, "elsewhere" * (differs == "address"))
    assert [is_remembered(first), is_remembered(second)] == [False, differs == "neither"]


@pytest.mark.parametrize(
    ("verifier", "drafter"),
    [
        ({"prefix_cache": False}, {}),
        ({}, {"model": {"prefix_cache": False}}),
        ({}, {"lookup": LookupSettings(memory=0)}),
    ],
    ids=["the-verifiers-cache", "the-drafters-cache", "no-memory"],
)
def test_nothing_is_remembered_with_a_cache_off(zoo, verifier, drafter):
    (pair := Lockstep(zoo.target, **verifier)).attach(lookup(zoo, **drafter), max_nodes=8)
    assert [is_remembered(pair) for _ in range(2)] == [False, False]


TOKENS = st.lists(st.integers(0, 2), max_size=12)


@given(st.lists(TOKENS, max_size=4), TOKENS, st.integers(1, 10))
def test_guesses_are_those_of_a_search_through_the_answers(answers, end, longest):
    memory, followers = Memory(LookupSettings(1, longest, memory=0.1)), {}
    for answer in answers:
        memory.add(7, answer, 0)
        memory.add(8, answer[::-1], 0)
        for at in range(len(answer)):
            for length in range(min(2, longest), min(at, len(end), longest) + 1):
                if answer[at - length : at] == end[-length:]:
                    followers.setdefault(length, []).insert(0, answer[at])
    expected = Counter(followers[max(followers)] if followers else ())
    assert [*memory.candidates(7, end, 3)] == [token for token, _ in expected.most_common()]


def test_the_oldest_answers_give_way_and_no_owner_ever_sees_anothers():
    memory, rng, answers = Memory(SMALL), Random(0), []
    for index in range(300):
        owner = index % 3
        answers.append([rng.randrange(1000) * 3 + owner for _ in range(rng.randint(4, 60))])
        memory.add(owner, answers[-1], 0)
        assert answers[-1][-1] in memory.candidates(owner, answers[-1][:-1], 4)
        for answer in answers[-20:]:
            assert all(each % 3 == owner for each in memory.candidates(owner, answer[:-1], 4))
    assert not memory.candidates(0, answers[0][:-1], 4)


def test_it_takes_the_memory_that_it_is_given_and_no_more():
    tracemalloc.start()
    try:
        memory = Memory(LookupSettings(memory=0.2))
        for index in range(100):
            memory.add(
                memory.owner(str(index)), range(index, index + 100 * (1 + index // 99 * 99)), 0
            )
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.19e6 < held < 0.23e6


@pytest.mark.parametrize(("phrase", "is_sure"), [([1, 2, 3], False), ([1, 2, 3, 4, 5], True)])
def test_lookup_is_sure_of_a_common_phrase_and_not_of_the_end_of_a_common_word(phrase, is_sure):
    memory = Memory(settings := LookupSettings(memory=0.1))
    for other in range(100, 120):
        memory.add(memory.owner(""), [other, *phrase, other, other], 0)
    assert Index(settings, [99, 1, 2], None, memory, "").is_sure() == is_sure
