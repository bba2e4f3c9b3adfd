"""Earlier answers, in a ring of fixed size: what followed the last few tokens in other requests."""

import secrets
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from drafter_svc.lookup.evidence import chance
from drafter_svc.settings import LookupSettings

ORDERS = (2, 8, 32)  # the lengths of the n-grams that are indexed
MOST_PLACES = 16  # the latest of an n-gram's places, which alone are compared
GAP = -1  # stands before and after each answer, so that no match runs into another


class Memory:
    """Hash chains over flat arrays, so its size is exact and the garbage collector never walks it.

    New answers overwrite the oldest. A link may then lead to an unrelated place, which is harmless
    because the owner and the tokens of each place are compared.
    """

    def __init__(self, settings: LookupSettings) -> None:
        self._shortest, self._longest = settings.min_match, settings.max_match
        self._orders = sorted({min(each, self._longest) for each in ORDERS}, reverse=True)
        # A place has a token and an owner, and for each order a link and a chain's head.
        self._size = int(settings.memory * 1e6) // (4 + 8 + 8 * len(self._orders))
        self._tokens, self._owners = self._array(np.int32), self._array(np.int64)
        self._heads = {order: self._array(np.int32) for order in self._orders}
        self._links = {order: self._array(np.int32) for order in self._orders}
        self._end, self._key = 0, secrets.token_bytes(16)

    def owner(self, scope: str) -> int:
        """It is keyed with a secret, so that no tenant can look for a scope that collides."""
        digest = blake2b(scope.encode(), digest_size=8, key=self._key).digest()
        return int.from_bytes(digest, signed=True)

    def add(self, owner: int, tokens: Sequence[int], start: int) -> None:
        """Remembers the tokens from `start` on, behind as many others as a match can reach."""
        context = min(start, self._longest)
        kept = tuple(tokens[start - context :][: max(0, self._size - 2)])
        if len(kept) <= context:
            return
        first = 1 + (self._end if self._end + len(kept) + 2 <= self._size else 0)
        self._end = first + len(kept)
        np.asarray(self._tokens)[first - 1 : self._end + 1] = (GAP, *kept, GAP)
        np.asarray(self._owners)[first : self._end] = owner
        for order in self._orders:
            heads, links = self._heads[order], self._links[order]
            for index in range(max(context, order), len(kept)):
                chain = self._chain(owner, kept[index - order : index])
                links[first + index], heads[chain] = heads[chain], first + index

    def candidates(self, owner: int, end: Sequence[int], count: int) -> dict[int, float]:
        """The commonest tokens after the longest matches of `end`. The latest wins a tie."""
        for order in self._orders if self._end else ():
            lengths = self._matches(owner, end, order)
            if (longest := max(lengths.values(), default=0)) >= max(order, self._shortest):
                uses = Counter(self._tokens[at] for at in lengths if lengths[at] == longest)
                best = uses.most_common(count)
                return {token: chance(each, uses.total(), longest) for token, each in best}
        return {}

    def _matches(self, owner: int, end: Sequence[int], order: int) -> dict[int, int]:
        """For the places on a chain, the latest first, how many tokens before each are `end`'s."""
        tokens, lengths = self._tokens, {}
        at, most = (
            self._heads[order][self._chain(owner, end[-order:])],
            min(len(end), self._longest),
        )
        for _ in range(MOST_PLACES):
            if not at:  # the first place is always a gap
                break
            if self._owners[at] == owner and tokens[at] != GAP:
                length = 0
                while length < most and tokens[at - 1 - length] == end[-1 - length]:
                    length += 1
                lengths[at] = length
            at = self._links[order][at]
        return lengths

    def _chain(self, owner: int, ngram: Sequence[int]) -> int:
        return hash((owner, *ngram)) % self._size

    def _array(self, dtype: type[np.signedinteger]) -> memoryview:
        """A view gives single numbers several times as fast as NumPy does."""
        return np.zeros(self._size, dtype).data
