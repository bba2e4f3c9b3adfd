"""Whose turn it is. Calls get equal shares, however many samples each has."""

from collections import Counter
from collections.abc import Iterable, Mapping

from verifier_svc.engine.sequence import Sequence


class Shares:
    """How many sequences each call has running."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._counts = Counter(each.call for each in running)

    def neediest(self, waiting: Iterable[Sequence]) -> Sequence:
        """The first in line, of the calls that have the fewest."""
        return min(waiting, key=self._of)

    def victim(self, running: list[Sequence]) -> Sequence:
        """The youngest, of the calls that have the most."""
        return max(reversed(running), key=self._of)

    def should_yield(self, running: Sequence, waiting: Sequence) -> bool:
        """Only if that evens the shares, so two calls never take one place back and forth."""
        return self._of(running) > self._of(waiting) + 1

    def _of(self, sequence: Sequence) -> int:
        return self._counts[sequence.call]


def prefill_order(rows: Mapping[Sequence, int]) -> list[Sequence]:
    """The call with the fewest rows left goes first, but never twice in a row before the oldest.

    `rows` has what each sequence has yet to prefill, oldest first.
    """
    by_call = Counter[object]()
    for sequence, count in rows.items():
        by_call[sequence.call] += count
    oldest = next((each for each, count in rows.items() if count), None)
    owed = oldest.call if oldest and oldest.passed_over else None
    order = sorted(
        rows, key=lambda each: bool(rows[each]) * (each.call is not owed) * by_call[each.call]
    )
    if oldest:
        oldest.passed_over = next(each for each in order if rows[each]).call is not oldest.call
    return order
