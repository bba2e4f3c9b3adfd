"""A suffix automaton over a sequence's tokens: what followed its last few tokens before."""

from collections.abc import Iterable
from heapq import nlargest
from typing import NamedTuple

from drafter_svc.lookup.evidence import chance
from drafter_svc.settings import LookupSettings


class State:
    """The runs of tokens that end at one same set of places. `length` is the longest one's."""

    __slots__ = ("length", "link", "next", "seen", "uses")

    def __init__(self, length: int, link: "State | None" = None) -> None:
        self.length, self.link = length, link  # the link holds the next shorter suffixes
        self.next: dict[int, State] = {}
        self.uses = 0  # exact for runs of up to max_match + 1 tokens
        self.seen = 0  # where such a run last ended


class Match(NamedTuple):
    state: State
    length: int


class Automaton:
    """Takes constant amortised time a token, since only bounded suffixes are counted."""

    def __init__(self, settings: LookupSettings) -> None:
        self._shortest, self._longest = settings.min_match, settings.max_match
        self._last = State(0)
        self._end = Match(self._last, 0)  # the last max_match + 1 tokens

    def __len__(self) -> int:
        return self._last.length

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._append(token)
            self._end = _follow(self._end, token, self._longest + 1)
            state: State | None = self._end.state
            while state:
                state.uses, state.seen, state = state.uses + 1, len(self), state.link

    def match(self, path: Iterable[int] = ()) -> Match:
        """The longest suffix of the tokens and then `path` that has been followed by a token."""
        state, length = _cut(self._end.state, min(self._end.length, self._longest))
        for token in path:
            state, length = _follow(Match(state, length), token, self._longest)
        while not state.next and state.link:
            length, state = state.link.length, state.link
        return Match(state, length)

    def candidates(self, path: Iterable[int], count: int) -> dict[int, float]:
        """The commonest next tokens, the latest first among equals, with their chances."""
        state, length = self.match(path)
        if length < self._shortest:
            return {}
        total = state.uses - (state.seen == len(self))
        best = nlargest(count, state.next.items(), lambda each: (each[1].uses, each[1].seen))
        return {token: chance(after.uses, total, length) for token, after in best}

    def _append(self, token: int) -> None:
        new, state = State(len(self) + 1), self._last
        self._last = new
        while token not in state.next:
            state.next[token] = new
            if not state.link:
                new.link = state
                return
            state = state.link
        old = new.link = state.next[token]
        if old.length == state.length + 1:
            return
        # Only the shorter runs of `old` now also end here, so they get a state of their own.
        new.link = old.link = clone = State(state.length + 1, old.link)
        clone.next, clone.uses, clone.seen = dict(old.next), old.uses, old.seen
        shorter: State | None = state
        while shorter and shorter.next[token] is old:
            shorter.next[token], shorter = clone, shorter.link


def _follow(match: Match, token: int, longest: int) -> Match:
    state, length = _cut(*match)
    while token not in state.next and state.link:
        length, state = state.link.length, state.link
    if token not in state.next:
        return Match(state, 0)
    return _cut(state.next[token], min(length + 1, longest))


def _cut(state: State, length: int) -> Match:
    """The state of the suffix of this length."""
    while state.link and state.link.length >= length:
        state = state.link
    return Match(state, length)
