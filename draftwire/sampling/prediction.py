"""Follows an answer through the text that was predicted for it, and finds it again after an edit.

A drafter proposes what comes next there, and the verifier counts what came true.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SEARCHED = (8, 4, 2, 1)  # lengths of the answer's end that are looked for
CONTEXT = max(SEARCHED)
NEAR = 32  # tokens past the anchor, within which an edit is likely to end
NEAR_STRENGTH = 2
FIRM = 4  # a strength that chance alone seldom gives


class Place(NamedTuple):
    """Where in the prediction an answer stands. An empty one stands firmly at the start."""

    cursor: int = 0  # the token that should come next
    matched: int = 0  # how many of the tokens before that are the answer's last ones
    strength: int = FIRM  # `matched`, and more if the place was to be expected
    anchor: int = 0  # the cursor when the place was last firm


class Prediction:
    """Follows one answer from `start` on. `tokens` is the sequence's own list, which only grows."""

    def __init__(self, predicted: tuple[int, ...], tokens: list[int], start: int) -> None:
        self.predicted, self._text = predicted, _as_text(predicted)
        self._tokens, self._start, self._end = tokens, start, start
        self._place = Place()
        self._met = bytearray(len(predicted))  # whether each has appeared in the answer
        self._accepted = 0

    def next_token(self, path: Sequence[int] = ()) -> tuple[int, int] | None:
        """What should follow the committed tokens and then `path`, and the strength of that."""
        self.catch_up()
        place, recent = self._place, self._recent()
        for token in path:
            recent.append(token)
            place = self._follow(place, recent)
        if place.strength and place.cursor < len(self.predicted):
            return self.predicted[place.cursor], place.strength
        return None

    def accepted(self) -> int:
        """How many of the predicted tokens have appeared in the answer, at a firm place."""
        self.catch_up()
        # A text that is predicted twice may be answered once, and match both.
        return min(self._accepted, self._end - self._start)

    def catch_up(self) -> None:
        while self._end < len(self._tokens):
            self._end += 1
            self._place = place = self._follow(self._place, self._recent())
            if place.strength >= FIRM:
                for index in range(place.cursor - min(place.matched, CONTEXT), place.cursor):
                    self._accepted += not self._met[index]
                    self._met[index] = True

    def _recent(self) -> list[int]:
        return self._tokens[max(self._start, self._end - CONTEXT) : self._end]

    def _follow(self, place: Place, recent: list[int]) -> Place:
        """`recent` ends with the token that came at `place`."""
        cursor, matched, strength, anchor = place
        if self.predicted[cursor : cursor + 1] == (recent[-1],):
            place = Place(cursor + 1, matched + 1, strength + 1, anchor)
        else:  # at first, the likeliest edit is one token for another
            place = Place(cursor + 1, 0, int(strength >= FIRM), anchor)
        if place.strength < FIRM:
            place = max([place, *self._search(recent, anchor)], key=lambda each: each.strength)
        return place._replace(anchor=place.cursor) if place.strength >= FIRM else place

    def _search(self, recent: list[int], anchor: int) -> Iterator[Place]:
        """For each length, the first place past the anchor, or else the last one before it."""
        for length in (each for each in SEARCHED if each <= len(recent)):
            end = _as_text(recent[-length:])
            found = self._text.find(end, max(0, anchor + 1 - length))
            if found < 0:
                found = self._text.rfind(end, 0, anchor)
            if found >= 0:
                is_near = 0 < found + length - anchor <= NEAR
                yield Place(found + length, length, length + NEAR_STRENGTH * is_near, anchor)


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str.find` does the searching."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])
