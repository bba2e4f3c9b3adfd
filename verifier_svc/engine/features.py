"""The target's hidden states that drafters have asked for, kept beside the KV pages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftwire.cache.pages import Move, PageTable
from draftwire.cache.span import PAGE_SIZE, Span, addresses
from draftwire.protocol.speculation import FeatureNeeds

CHUNK_BYTES = 1 << 20  # well below gRPC's default limit of 4 MiB a message


@dataclass(frozen=True)
class _Plane:
    """One layer's states, by KV address. Memory is taken as it is written."""

    states: NDArray[np.int16]  # [slots, width], the bits of bf16
    known: NDArray[np.bool_]  # false where the slot's KV is older than the plane


class FeatureStore:
    def __init__(self, pages: int, width: int) -> None:
        self._slots, self._width = pages * PAGE_SIZE, width
        self._planes: dict[int, _Plane] = {}

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self._planes)

    def keep(self, layers: Iterable[int]) -> None:
        """Keeps these layers from now on.

        Others go only when a new one comes, so that a restarted drafter finds its features.
        """
        if not self._planes.keys() >= (wanted := set(layers)):
            self._planes = {
                each: self._planes.get(each) or self._plane() for each in sorted(wanted)
            }

    def write(self, spans: Sequence[Span], states: NDArray[np.int16]) -> None:
        """`states` is [layers, rows, width], for the rows of a pass."""
        at = np.concatenate([addresses(span.pages, span.slots) for span in spans])
        for plane, own in zip(self._planes.values(), states, strict=True):
            plane.states[at], plane.known[at] = own, True

    def move(self, paths: Iterable[Sequence[Move]]) -> None:
        if moves := [move for path in paths for move in path]:
            sources, destinations = np.array(moves).T
            for plane in self._planes.values():
                plane.states[destinations] = plane.states[sources]

    def read(
        self, table: PageTable, needs: FeatureNeeds, start: int
    ) -> Iterator[tuple[int, bytes]]:
        """Chunks and their first positions: all from `start` on, or from the last gap on."""
        at = addresses(table.pages, range(start, table.length))
        planes = [self._planes[each] for each in needs.layers]
        gaps = np.flatnonzero(~np.logical_and.reduce([each.known[at] for each in planes]))
        rows = max(1, CHUNK_BYTES // needs.row_bytes)
        for first in range(int(gaps[-1]) + 1 if len(gaps) else 0, len(at), rows):
            chunk = np.hstack([each.states[at[first : first + rows]] for each in planes])
            yield start + first, chunk.tobytes()

    def _plane(self) -> _Plane:
        return _Plane(
            np.empty((self._slots, self._width), np.int16), np.zeros(self._slots, np.bool_)
        )
