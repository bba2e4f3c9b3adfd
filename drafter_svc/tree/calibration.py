"""What a drafter learns as it goes: how often its candidates are right, and what a pass takes."""

from collections import defaultdict
from collections.abc import Iterator

from drafter_svc.tree.builder import Candidates, Hint
from draftwire.sampling.settings import Sampling

PRIOR = 3.0  # as if this many hits had been foretold exactly
PRIOR_MISSES = 1.0  # and as if this many misses had been, for all kinds together
MEMORY = 0.995  # for each candidate of the same kind
UNTESTED_MEMORY = 0.95  # or a kind too poor to be sent would never be tested again
MOST_CERTAIN = 0.99
RANKS = 3  # later siblings are of the last one's kind
HINT_DOUBT = 8  # a power of lookup's chance, until more is known: the model has read the same text

Kind = tuple[object, ...]
Rule = tuple[bool, bool]


class Calibration:
    """Scales a candidate's chance by the hits that its kind has had, over those predicted.

    A kind that has had few tests takes after the model's other first candidates. So a draft that
    is right more often than it thinks, as a copy of the target is, gets deep trees at once.

    It knows only earlier verdicts, so it cannot tie a node's score to the node's own token.
    """

    def __init__(self) -> None:
        self._hits = defaultdict[Kind, float](float)
        self._foretold = defaultdict[Kind, float](float)
        # Of a model's first candidates under each rule: the misses, and those that it foretold.
        self._misses = defaultdict[Rule, float](float)
        self._doubts = defaultdict[Rule, float](float)
        # Of disputed hints: their hits beyond those that the model foretold, and the most possible.
        self._surprises = defaultdict[Kind, float](float)
        self._disputes = defaultdict[Kind, float](float)
        self.pass_seconds = 0.0  # for each sequence in it
        self.hit_rate, self._tested = 0.0, 0  # of a model's first candidates

    def chances(self, candidates: Candidates, sampling: Sampling, count: int) -> list[float]:
        priors = candidates.chances[:count]
        if priors and candidates.source is None:
            rule = _rule(sampling)
            share = (self._misses[rule] + PRIOR_MISSES) / (self._doubts[rule] + PRIOR_MISSES)
            priors[0] = 1 - min(1, share) * (1 - priors[0])
        return [
            min(
                MOST_CERTAIN,
                (chance * self._hits[kind] + prior * PRIOR) / (self._foretold[kind] + PRIOR),
            )
            for (kind, chance), prior in zip(
                _kinds(candidates, sampling, count), priors, strict=True
            )
        ]

    def trust(self, hint: Hint) -> float:
        """The share of a model's distribution to give to lookup's token.

        It is how often such hints were right against the model: 0 where lookup adds nothing.
        """
        kind, prior = _hint_kind(hint), PRIOR * hint.chance**HINT_DOUBT
        return max(0, (self._surprises[kind] + prior) / (self._disputes[kind] + PRIOR))

    def learn(self, candidates: Candidates, sampling: Sampling, count: int, token: int) -> None:
        """The first `count` candidates were put to the test, and `token` came."""
        if (hint := candidates.hint) and hint.is_disputed:
            kind, surprise = _hint_kind(hint), (hint.token == token) - hint.draft_prob
            self._surprises[kind] = MEMORY * self._surprises[kind] + surprise
            self._disputes[kind] = MEMORY * self._disputes[kind] + 1 - hint.draft_prob
        if count and candidates.tokens and candidates.source is None:
            self._tested += 1
            weight = max(1 / self._tested, 1 - MEMORY)
            is_hit, rule = candidates.tokens[0] == token, _rule(sampling)
            self.hit_rate += weight * (is_hit - self.hit_rate)
            self._misses[rule] = MEMORY * self._misses[rule] + 1 - is_hit
            self._doubts[rule] = MEMORY * self._doubts[rule] + 1 - candidates.chances[0]
        kinds = _kinds(candidates, sampling, max(count, RANKS))
        for rank, (own, (kind, chance)) in enumerate(zip(candidates.tokens, kinds, strict=False)):
            if rank < count:
                self._hits[kind] = MEMORY * self._hits[kind] + (own == token)
                self._foretold[kind] = MEMORY * self._foretold[kind] + chance
            else:
                self._hits[kind] *= UNTESTED_MEMORY
                self._foretold[kind] *= UNTESTED_MEMORY

    def time_pass(self, seconds: float) -> None:
        """A pass that stalled, or also prefilled many tokens, counts as twice the usual at most."""
        usual = min(self.pass_seconds, 2 * seconds) or seconds
        self.pass_seconds = usual + 0.1 * (min(seconds, 2 * usual) - usual)


def _hint_kind(hint: Hint) -> Kind:
    return hint.source, int(5 * hint.chance)


def _rule(sampling: Sampling) -> Rule:
    return sampling.greedy, sampling.repeatable


def _kinds(candidates: Candidates, sampling: Sampling, count: int) -> Iterator[tuple[Kind, float]]:
    rule = _rule(sampling)
    for rank, chance in enumerate(candidates.chances[:count]):
        yield (candidates.source, rule, min(rank, RANKS - 1), int(10 * chance)), chance
