"""Rank 0 schedules, and the other ranks repeat each call that it makes of its model."""

from collections.abc import Iterator
from typing import Any

from draftwire.distributed.group import Group


class Mirror:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._unsent: list[tuple[str, object]] = []

    def send(self, method: str, argument: object, *, now: bool = True) -> None:
        """For rank 0. Unless `now`, the call rides with the next one."""
        self._unsent.append((method, argument))
        if now:
            self._group.broadcast(self._unsent)
            self._unsent = []

    def calls(self) -> Iterator[tuple[str, Any]]:
        """For the other ranks. It never ends."""
        while True:
            yield from _tuples(self._group.broadcast())


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
