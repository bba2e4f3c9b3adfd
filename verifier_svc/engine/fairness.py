"""Whose turn it is. Calls get equal shares, however many samples each has."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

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

    def yielding(self, running: list[Sequence], waiting: Sequence) -> Iterator[Sequence]:
        """Victims in turn, while that evens the shares: no two calls take a place back and forth.

        Each one is counted out of its call's share.
        """
        rest = [*running]
        while rest and self._of(victim := self.victim(rest)) > self._of(waiting) + 1:
            rest.remove(victim)
            self._counts[victim.call] -= 1
            yield victim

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
