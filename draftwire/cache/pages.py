"""One sequence's pages: which slots are committed, and which are tentative. It has no tensors."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256

from draftwire.cache.pool import PagePool
from draftwire.cache.span import PAGE_SIZE, Span, pages_for
from draftwire.cache.window import Window, window_in
from draftwire.sampling.tree import ROOT

# From and to, each as page * PAGE_SIZE + offset. The same follow for the window's pages, if any.
Move = tuple[int, ...]


class PageTable:
    """One sequence's KV: `length` committed tokens, and after them the nodes of a tree.

    Nodes are numbered in the order they were added since the last `keep`. A page is cached as
    soon as its last slot is given to a committed token, which is before the pass that writes it.
    That lets the samples of one prompt share a single prefill: in each layer, a pass stores all
    its rows' KV before any row attends.
    """

    def __init__(self, pool: PagePool, salt: str = "") -> None:
        self._pool = pool
        self._tokens: list[int] = []
        self._nodes: list[int] = []  # their tokens
        self._branches: list[tuple[int, ...]] = []
        # Hashed twice, a salt cannot pose as a page.
        self._salt_key = sha256(sha256(salt.encode()).digest()).digest()
        self.keys: list[bytes] = []  # of the full pages
        self.pages: list[int] = []
        self.window = window_in(pool.beside, self.keys) if pool.beside else None

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def nodes(self) -> int:
        return len(self._nodes)

    @property
    def caching(self) -> bool:
        return self._pool.caching

    @property
    def own_pages(self) -> Counter[PagePool]:
        """How many its release would make available."""
        own = Counter({self._pool: sum(self._pool.holders[each] == 1 for each in self.pages)})
        return own + self.window.own_pages() if self.window else own

    def count_hit(self) -> None:
        """For the pages that it has reused."""
        for page in self.pages[: self.length // PAGE_SIZE]:
            self._pool.hits[page] += 1

    def hits(self, length: int) -> int:
        """How many calls have found the whole pages of its first so many tokens in the cache."""
        pages = min(length, self.length) // PAGE_SIZE
        return self._pool.hits[self.pages[pages - 1]] if pages else 0

    def reuse(self, tokens: Sequence[int]) -> int:
        """Follows `tokens` through cached pages, short of the last token, whose logits are needed.

        Returns how many tokens that added.
        """
        assert not self._branches, "a tree stands where these pages would go"
        if not self.window and len(tokens) <= (1 + len(self.keys)) * PAGE_SIZE:
            return 0
        before, keys = self.length, self.keys.copy()
        for index in range(len(keys), (len(tokens) - 1) // PAGE_SIZE):
            own = tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            if (key := self._key_after(keys, own)) not in self._pool:
                break
            keys.append(key)
        for index in range(
            len(self.keys), self.window.resume(keys, len(tokens)) if self.window else len(keys)
        ):
            page = self._pool.share(keys[index])
            if index < len(self.pages):
                self._pool.give_back(self.pages[index])
            self.pages[index : index + 1] = [page]
            self._tokens[index * PAGE_SIZE :] = tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            self.keys.append(keys[index])
        return self.length - before

    def shortfall(self, slots: int, *, in_chunks: bool = False) -> Counter[PagePool]:
        """How many more pages each pool would need, for `reserve` to succeed."""
        lack = {self._pool: pages_for(slots) - len(self.pages) - self._pool.available}
        if self.window:
            lack |= self.window.shortfall(self._window_slots(self.window, slots, in_chunks))
        return +Counter(lack)

    def reserve(self, slots: int, *, in_chunks: bool = False) -> bool:
        """Makes room for this many slots in all, or takes nothing and returns False.

        If they are prefilled `in_chunks`, each of which asks `next_rows`, a window needs less room.
        """
        missing = pages_for(slots) - len(self.pages)
        if missing > self._pool.available:
            return False
        if window := self.window:
            needed = self._window_slots(window, slots, in_chunks)
            if max(window.shortfall(needed).values()) > 0:
                return False
            window.reserve(needed)
        if missing > 0:
            self.pages += [self._pool.take() for _ in range(missing)]
        return True

    def next_rows(self, rows: int) -> int:
        """Makes room for the next chunk of a prefill, and for one row after it. Gives its rows.

        They are fewer if a window finds too few spare pages, or if a snapshot is wanted on the way.
        """
        if not (rows and self.window):
            return rows
        if (ahead := self.window.fork - self.length) > 0:
            rows = min(rows, ahead)
        return min(rows, self.window.grow(self.length + rows + 1) - self.length - 1)

    def extend(
        self, tokens: Sequence[int], nodes: Iterable[tuple[int, int]] = (), *, logit_rows: int
    ) -> Span:
        """Gives reserved slots to committed tokens, and then to (parent, token) nodes.

        The span's pass must be made before the table is used again.
        """
        assert not (tokens and self._branches), "a tree stands where these tokens would go"
        start, first, branches, own = self.length, len(self._nodes), self._branches, self._nodes
        if tokens:
            self._commit(tokens)
        slot = start + len(tokens) + first
        for parent, token in nodes:
            branches.append((slot,) if parent == ROOT else (slot, *branches[parent]))
            own.append(token)
            slot += 1
        assert slot <= len(self.pages) * PAGE_SIZE, "not reserved"
        rows = (*tokens, *own[first:])
        beside = self.window.extend(start, self.length, slot) if self.window else ()
        return Span(tuple(self.pages), rows, start, tuple(branches[first:]), logit_rows, *beside)

    def slide(self) -> None:
        """After a pass, gives back what its window has left behind. `keep` does that too."""
        if self.window:
            self.window.slide(self.length)

    def keep(self, path: Sequence[int]) -> list[Move]:
        """Commits the nodes of `path` and frees the rest. Make the moves before the next pass."""
        start, moves = self.length, list[Move]()
        for depth, node in enumerate(path):
            if node != depth:
                move = _addresses(self.pages, start + node, start + depth)
                if self.window:
                    move += _addresses(self.window.pages, start + node, start + depth)
                moves.append(move)
        self._commit([self._nodes[node] for node in path])
        if self.window:
            self.window.keep(start, self.length)
        self._drop_the_rest()
        return moves

    def release(self) -> None:
        if self.window:
            self.window.release()
        del self._tokens[:], self.keys[:]
        self._drop_the_rest()

    def _window_slots(self, window: Window, slots: int, in_chunks: bool) -> int:
        """The least chunk is one row, with one after it."""
        return window.needs(self.length, slots, 2 if in_chunks else slots)

    def _key_after(self, keys: list[bytes], page_tokens: Sequence[int]) -> bytes:
        before = keys[-1] if keys else self._salt_key
        return sha256(before + array("i", page_tokens).tobytes()).digest()

    def _commit(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        for index in range(len(self.keys), self.length // PAGE_SIZE):
            own = self._tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            self.keys.append(self._key_after(self.keys, own))
            self._pool.cache(self.keys[-1], self.pages[index])

    def _drop_the_rest(self) -> None:
        """Last page first, so that the cache loses the end of a prefix before its start."""
        del self._nodes[:], self._branches[:]
        while len(self.pages) > pages_for(self.length):
            self._pool.give_back(self.pages.pop())


def _addresses(pages: list[int], *slots: int) -> Move:
    return tuple(pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE for slot in slots)
