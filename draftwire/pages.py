"""Who owns which KV pages, and which slots are committed or tentative. It holds no tensors."""

from collections.abc import Iterable, Sequence

from draftwire.batch import Span
from draftwire.tree import ROOT

PAGE_SIZE = 16  # kPageSize in kernels/cpu/attention.h

Move = tuple[int, int]  # from and to, each as page * PAGE_SIZE + offset


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


class PagePool:
    """The free pages. The last freed is the first reused, so untouched pages cost no memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = list(reversed(range(size)))


class PageTable:
    """One sequence's KV: `length` committed tokens, and after them the nodes of a tree.

    Nodes are numbered in the order they were added since the last `keep`.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._branches: list[tuple[int, ...]] = []
        self.pages: list[int] = []
        self.length = 0

    def reserve(self, slots: int) -> bool:
        """Makes room for this many slots in all, or takes nothing and returns False."""
        missing = pages_for(slots) - len(self.pages)
        if missing > len(self._pool.free):
            return False
        self.pages += [self._pool.free.pop() for _ in range(missing)]
        return True

    def extend(
        self, tokens: Sequence[int], nodes: Iterable[tuple[int, int]] = (), *, logit_rows: int
    ) -> Span:
        """Gives reserved slots to committed tokens, and then to (parent, token) nodes."""
        assert not (tokens and self._branches), "a tree stands where these tokens would go"
        start, first_node, rows = self.length, len(self._branches), list(tokens)
        self.length += len(tokens)
        for parent, token in nodes:
            ancestors = () if parent == ROOT else self._branches[parent]
            self._branches.append((self.length + len(self._branches), *ancestors))
            rows.append(token)
        assert pages_for(self.length + len(self._branches)) <= len(self.pages), "not reserved"
        branches = tuple(self._branches[first_node:])
        return Span(tuple(self.pages), tuple(rows), start, branches, logit_rows)

    def keep(self, path: Sequence[int]) -> list[Move]:
        """Commits the nodes of `path` and frees the rest. Make the moves before the next pass."""
        moves = [
            (self._address(self.length + node), self._address(self.length + depth))
            for depth, node in enumerate(path)
            if node != depth
        ]
        self._truncate(self.length + len(path))
        return moves

    def release(self) -> None:
        self._truncate(0)

    def _address(self, slot: int) -> int:
        return self.pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE

    def _truncate(self, length: int) -> None:
        self.length = length
        self._branches.clear()
        while len(self.pages) > pages_for(length):
            self._pool.free.append(self.pages.pop())
