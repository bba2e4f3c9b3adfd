"""The one goodness-of-fit test that right rules must pass and wrong rules must fail."""

from collections import Counter

from scipy.stats import chisquare

SIGNIFICANCE = 1e-4


def follows(samples, probabilities):
    """Whether the samples could have come from `probabilities`, a mapping from outcomes."""
    counts = Counter(samples)
    if any(not probabilities.get(outcome) for outcome in counts):
        return False
    scale = len(samples) / sum(probabilities.values())
    cells = sorted((p * scale, counts[outcome]) for outcome, p in probabilities.items() if p)
    while cells[0][0] < 10:  # the test needs cells that are not too rare
        (expected, seen), (more_expected, more_seen), *rest = cells
        cells = sorted([(expected + more_expected, seen + more_seen), *rest])
    expected, seen = zip(*cells, strict=True)
    return chisquare(seen, expected).pvalue > SIGNIFICANCE
