"""Which pages of one kind are held, cached or free. It has no tensors."""

from collections import OrderedDict
from typing import NamedTuple

from draftwire.cache.span import PAGE_SIZE


class WindowPools(NamedTuple):
    """For the layers that need only a sequence's last tokens."""

    pages: "PagePool"
    window: int = 0  # the widest of the windowed layers
    states: "PagePool | None" = None  # of the recurrent layers. Each of its pages is one state.


class PagePool:
    """A page is held by one or more tables, or idle (held by none, but cached), or free.

    A key names all the tokens up to the end of a page. A cached page's KV never changes, except
    that a copy of the target may replace its own with the target's.
    """

    def __init__(
        self, size: int, *, caching: bool = True, beside: WindowPools | None = None
    ) -> None:
        self.size, self.caching, self.beside = size, caching, beside
        self.claimed = 0  # of states: how many the running sequences may hold at once
        # The last freed is the first reused, so untouched pages cost no memory.
        self.free = list(reversed(range(size)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders = [0] * size
        self.hits = [0] * size  # how many calls have found each in the cache
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    @property
    def cache_tokens(self) -> int:
        return self.size * PAGE_SIZE * self.caching

    def take(self) -> int:
        """A page to write to. If none is free, the least recently used leaves the cache."""
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self.holders[page], self.hits[page] = 1, 0
        return page

    def share(self, key: bytes) -> int:
        """Holds the page that is cached under `key`."""
        page = self._pages[key]
        self.holders[page] += 1
        self.idle.pop(page, None)
        return page

    def cache(self, key: bytes, page: int) -> None:
        if self.caching and self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def give_back(self, page: int, *, evict_first: bool = False) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if page in self._keys:
            self.idle[page] = None
            self.idle.move_to_end(page, last=not evict_first)
        else:
            self.free.append(page)
