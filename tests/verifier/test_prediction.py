"""Predicted outputs: followed through edits, counted, and with no say in the answer."""

from random import Random

import pytest

from drafter_svc.settings import Method
from draftwire import Request, Sampling
from draftwire.sampling.prediction import Prediction
from tests.support.drafts import drafter_for
from tests.support.lockstep import Lockstep, fixed, greedy
from tests.support.models import byte_tokenizer, stock_greedy
from verifier_svc.api.prompts import encode_prediction

PROMPT = (2, 7, 1, 8)
TEXT = [*range(100, 300)]
EDITS = {  # the answer, and how many of its tokens are not foreseen
    "none": (TEXT, 0),
    "substitution": ([*TEXT[:50], 1, *TEXT[51:]], 1),
    "insertion": ([*TEXT[:50], 1, 2, 3, *TEXT[50:]], 4),
    "deletion": ([*TEXT[:50], *TEXT[150:]], 2),
    "preamble": ([1, 2, 3, *TEXT], 4),
    "moved-back": ([*TEXT[100:], *TEXT[:100]], 4),
}


def follow(predicted, answer):
    """How many tokens were not foreseen, and how many of the predicted ones count as accepted."""
    prediction, missed = Prediction(tuple(predicted), tokens := [*PROMPT], len(PROMPT)), 0
    ahead = Prediction(tuple(predicted), [*PROMPT], len(PROMPT))
    for index, token in enumerate(answer):
        guess = prediction.next_token()
        assert guess == ahead.next_token(answer[:index])
        missed += not guess or guess[0] != token
        tokens.append(token)
        prediction.accepted()
    return missed, prediction.accepted()


@pytest.mark.parametrize("edit", EDITS)
def test_the_text_is_found_again_after_an_edit(edit):
    answer, missed = EDITS[edit]
    assert follow(TEXT, answer) == (missed, len({*answer} & {*TEXT}))


def test_among_equal_lines_it_goes_on_from_the_edit():
    lines = [[1, 2, 3, 4, 5, 6, 7, 8, 9, 100 + index] for index in range(20)]
    predicted = [token for line in lines for token in line]
    assert follow(predicted, [*predicted[:121], 50, 51, *predicted[121:]]) == (3, 200)


def test_the_count_does_not_depend_on_how_many_tokens_each_step_commits():
    rng = Random(0)
    for _ in range(300):
        predicted, answer = (rng.choices(range(4), k=length) for length in (14, 6))
        assert Prediction(tuple(predicted), answer, 0).accepted() == follow(predicted, answer)[1]


def test_an_unrelated_answer_accepts_next_to_nothing():
    rng = Random(0)
    assert follow(*(rng.choices(range(500), k=300) for _ in range(2)))[1] < 10


@pytest.mark.parametrize("draft", [False, True], ids=["lookup", "beside-a-model"])
def test_an_edited_prediction_is_drafted_and_counted(zoo, draft):
    answer, pair = stock_greedy(zoo.target, PROMPT, 120), Lockstep(zoo.target)
    way = (
        {"draft": zoo.model(noise=1.0), "with_lookup": True} if draft else {"method": Method.SUFFIX}
    )
    pair.attach(drafter_for(zoo.target, limits=fixed(12, 2, 12), **way), max_nodes=12)
    predicted = (*answer[:40], *[257] * 7, *answer[40:80], *answer[85:])
    result, plain = (
        pair.submit(greedy(PROMPT, 120, plain=plain), prediction=predicted) for plain in (0, 1)
    )
    pair.run()
    assert result.tokens == answer
    assert result.usage.steps < 120 / 5
    for usage in (result.usage, plain.usage):
        assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == (115, 7)


def test_a_resumed_answer_takes_its_prediction_up_before_it_reaches_the_model_thread(zoo):
    answer, pair = stock_greedy(zoo.target, PROMPT, 160), Lockstep(zoo.target)
    pair.attach(drafter_for(zoo.target, limits=fixed(12, 1), method=Method.SUFFIX), max_nodes=12)
    result = pair.submit(greedy(PROMPT, 160, resume=[answer[:100]]), prediction=answer)
    assert result.sequence.prediction._accepted == 100
    pair.run()
    assert (result.tokens, result.usage.accepted_prediction_tokens) == (answer[100:], 160)
    assert result.usage.steps < 60 / 5


def test_no_prediction_changes_a_seeded_answer(zoo):
    pair, rng = Lockstep(zoo.target), Random(0)
    request = Request(PROMPT, max_tokens=40, sampling=Sampling(seed=1), logprobs=2)
    [expected] = pair.run(request)
    pair.attach(drafter_for(zoo.target, zoo.draft, with_lookup=True))
    for noise in (0, 0.1, 0.5, 1):
        predicted = [rng.randrange(256) if rng.random() < noise else e for e in expected.tokens]
        result = pair.submit(request, prediction=predicted)
        pair.run()
        assert result.output == expected.output


@pytest.mark.parametrize(("length", "kept"), [(0, 0), (100, 100), (101, 0), (10**6, 0)])
def test_a_prediction_beyond_the_limit_is_ignored(length, kept):
    assert len(encode_prediction("a" * length, byte_tokenizer(), vocab_size=259, most=100)) == kept
