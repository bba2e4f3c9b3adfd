"""Chunked prefill: the sequences of a pass share one chunk of rows, in the order given."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def share_chunk(
    sequences: Iterable[T], rows_to_prefill: Callable[[T], int], chunk: int
) -> Iterator[tuple[T, int, bool]]:
    """Gives each sequence with its number of rows, and whether those complete its prefill.

    A sequence is asked for its rows only once the caller has dealt with those before it, so that
    it can first reuse the pages that they have just taken on.
    """
    for sequence in sequences:
        wanted = rows_to_prefill(sequence)
        rows = min(wanted, chunk)
        chunk -= rows
        yield sequence, rows, rows == wanted
