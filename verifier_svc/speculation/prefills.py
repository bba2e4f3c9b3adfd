"""What a drafter's prefill of a sequence would cost: how fast it reads, and what it has read."""

from bisect import bisect_left
from collections import OrderedDict

from draftwire.cache.span import PAGE_SIZE
from verifier_svc.engine.sequence import Sequence

REMEMBERED_TOKENS = 256  # the weight of earlier prefills against a new one
FADING = 0.999  # for each step, so that a slow prefill is tried again in the end
SHARERS = 4  # the requests that a prefix is expected to serve, for each that has found it cached


class Prefills:
    """It mirrors the drafter's prefix cache by the target's own page keys.

    Where the mirror is too hopeful, the drafter seems slower, which makes up for it.
    """

    def __init__(self, cache_tokens: int) -> None:
        self.seconds_per_token = 0.0
        self._last_measured = 0.0
        self._pages = cache_tokens // PAGE_SIZE
        self._read: OrderedDict[bytes, None] = OrderedDict()  # least recently used first

    def unread(self, sequence: Sequence) -> int:
        keys = sequence.table.keys if sequence.table.caching else []
        pages = bisect_left(keys, True, key=lambda each: each not in self._read)
        return len(sequence.tokens) - PAGE_SIZE * pages

    def seconds(self, sequence: Sequence, to_come: int) -> float:
        """The sequence's own part of the cost, for its tokens so far and so many more."""
        unread, cached = self.unread(sequence), sequence.usage.cached_tokens
        own = min(unread, len(sequence.tokens) - cached) if self._pages else unread
        shared = (unread - own) / (SHARERS * max(1, sequence.table.hits(cached)))
        return self.seconds_per_token * (own + shared + to_come)

    def note_read(self, keys: list[bytes]) -> None:
        """Last page first, since the drafter loses the end of a prefix before its start."""
        for key in reversed(keys):
            self._read[key] = None
            self._read.move_to_end(key)
        while len(self._read) > self._pages:
            self._read.popitem(last=False)

    def record(self, tokens: int, seconds: float) -> None:
        """The quicker of the last two prefills counts, so one that stalled never does."""
        before, self._last_measured = self._last_measured, seconds / tokens
        excess = min(before, self._last_measured) - self.seconds_per_token
        self.seconds_per_token += excess * tokens / (tokens + REMEMBERED_TOKENS)

    def fade(self) -> None:
        self.seconds_per_token *= FADING
