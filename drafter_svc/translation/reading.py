"""A sequence as the draft reads it, and what the draft's next tokens say of the target's.

The two cut the same text in different places. So the draft's last token stays open, since more
text may make it a longer one, and the draft looks ahead for as long as its text may still grow
into a longer token of the target's.
"""

from collections import defaultdict
from typing import NamedTuple

from drafter_svc.translation.dictionary import Dictionary
from draftwire.sampling.processors import Path

# These shape the guesses, and so the speed. They cannot change the output.
LEAST_SHARE = 0.003  # of a guess, for a continuation that is followed at all
AHEAD_SHARE = 0.3  # and for one that is worth a pass
MOST_AHEAD = 8  # tokens of the draft
UNUSUAL_CUT = 0.02  # the odds that the target cuts a text otherwise than its tokenizer would
LONGEST_CHARACTER = 4  # bytes


class Guess(NamedTuple):
    chances: dict[int, float]  # of the target's next token
    wanted: list[Path]  # nodes of the draft that would improve it


class _Branch(NamedTuple):
    node: Path  # in the draft's tokens
    text: bytes  # beyond the target's
    share: float


class Reading:
    """Only new tokens and the open end are ever translated, so a step's work does not grow."""

    def __init__(self, dictionary: Dictionary, target_tokens: list[int]) -> None:
        self._dictionary, self._draft = dictionary, dictionary.draft
        self._target_tokens, self._read, self._open_end = target_tokens, 0, b""
        self.tokens: list[int] = []  # the draft's; the last is the root of its nodes
        self.next_probs: dict[Path, dict[int, float]] = {}  # after each node that has run

    @property
    def is_behind(self) -> bool:
        return self._read < len(self._target_tokens)

    def catch_up(self) -> Path:
        """Reads what the target has committed since. Gives the tokens that this settles."""
        text = self._open_end + self._dictionary.text_of(self._target_tokens[self._read :])
        tokens = self._draft.split(text)
        cut = max(0, len(tokens) - 1)
        while cut > max(0, len(tokens) - LONGEST_CHARACTER) and self._is_inside_a_character(
            tokens[cut]
        ):
            cut -= 1
        settled = tokens[:cut]
        if not self.tokens:
            start = self._draft.start or 0
            if not settled or (self._draft.adds_start and settled[0] != start):
                settled = (start, *settled)
        self._read, self._open_end = (
            len(self._target_tokens),
            b"".join(map(self._draft.spell, tokens[cut:])),
        )
        self.tokens += settled
        # A root runs only once.
        root = None if settled else self.next_probs.get(())
        self.next_probs = {} if root is None else {(): root}
        return settled

    def guess(self, path: Path) -> Guess:
        """After a path of the target's tokens, as far as `next_probs` tells."""
        node = self._draft.split(self._open_end + self._dictionary.text_of(path))
        if missing := [each for each in (node[:-1], node) if each not in self.next_probs]:
            return Guess({}, missing)
        last, branches = (path or self._target_tokens)[-1], self._endings(node)
        branches = [
            after for each in branches for after in ([each] if each.text else self._after(each))
        ]
        branches = self._as_the_target_cuts(last, branches)
        chances, wanted = defaultdict[int, float](float), []
        for branch in branches:  # which grows
            share = branch.share
            if len(branch.node) < len(node) + MOST_AHEAD and self._dictionary.may_grow(branch.text):
                if branch.node in self.next_probs:
                    branches += (longer := self._after(branch))
                    share -= sum(each.share for each in longer)
                elif share >= AHEAD_SHARE:
                    wanted.append(branch.node)
            token, _ = self._dictionary.next_token(last, branch.text)
            if token is not None and share > 0:
                chances[token] += share
        return Guess(chances, wanted)

    def _endings(self, node: Path) -> list[_Branch]:
        """The text may end with the node's token, or inside a longer one."""
        if not node:
            return [_Branch(node, b"", 1)]
        probs, own = self.next_probs[node[:-1]], self._draft.spell(node[-1])
        found = [_Branch(node, b"", probs.get(node[-1]) or min(probs.values(), default=1) / 2)]
        for token, prob in probs.items():
            text = self._draft.spell(token)
            if text.startswith(own) and text != own and token not in self._draft.added:
                found.append(_Branch((*node[:-1], token), text[len(own) :], prob))
        total = sum(each.share for each in found)
        return [each._replace(share=each.share / total) for each in found]

    def _after(self, branch: _Branch) -> list[_Branch]:
        least = LEAST_SHARE if branch.text else 0
        return [
            _Branch((*branch.node, token), branch.text + text, share)
            for token, prob in self.next_probs[branch.node].items()
            if (share := branch.share * prob) >= least and (text := self._draft.spell(token))
        ]

    def _as_the_target_cuts(self, last: int, branches: list[_Branch]) -> list[_Branch]:
        """A text that would have merged with the target's last token is not likely to follow it."""
        shares = [
            each.share * (1 if self._dictionary.next_token(last, each.text)[1] else UNUSUAL_CUT)
            for each in branches
        ]
        total = sum(shares)
        return [
            _Branch(e.node, e.text, share / total)
            for e, share in zip(branches, shares, strict=True)
            if share
        ]

    def _is_inside_a_character(self, token: int) -> bool:
        return b"\x80" <= self._draft.spell(token) < b"\xc0"
