import pytest

from drafter_svc.tree.builder import Candidates
from drafter_svc.tree.calibration import Calibration
from draftwire import Sampling

GREEDY, SAMPLED = Sampling(temperature=0), Sampling()
CANDIDATES = Candidates([5, 6], [0.4, 0.3])


def test_chances_approach_how_often_guesses_of_their_kind_came_true():
    calibration = Calibration()
    for token in [5, 5, 5, 5, 5, 5, 5, 6, 0, 0] * 100:
        calibration.learn(CANDIDATES, GREEDY, 2, token)
    assert calibration.chances(CANDIDATES, GREEDY, 2) == pytest.approx([0.7, 0.1], abs=0.02)
    assert calibration.chances(CANDIDATES, SAMPLED, 2) == pytest.approx(CANDIDATES.chances)


def test_a_kind_that_is_too_poor_to_be_sent_gets_another_chance():
    calibration = Calibration()
    for tested, most, least in (1, 0.02, 0), (0, 0.4, 0.3):
        for _ in range(200 + 300 * tested):
            calibration.learn(CANDIDATES, SAMPLED, tested, 0)
        assert least < calibration.chances(CANDIDATES, SAMPLED, 1)[0] < most


@pytest.mark.parametrize(
    ("token", "least", "most"), [(5, 0.85, 0.99), (0, 0.59, 0.61)], ids=["right", "wrong"]
)
def test_a_new_kind_of_first_guess_gains_by_the_others_hits_and_loses_nothing(token, least, most):
    calibration, new = Calibration(), Candidates([5, 6], [0.6, 0.1])
    for _ in range(5):
        calibration.learn(CANDIDATES, SAMPLED, 1, token)
    first, second = calibration.chances(new, SAMPLED, 2)
    assert least < first < most
    assert second == pytest.approx(0.1)
    assert calibration.chances(new, GREEDY, 2) == pytest.approx(new.chances)
