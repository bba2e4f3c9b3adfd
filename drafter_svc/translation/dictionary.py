"""What the tokens of two vocabularies spell. Text is bytes, since a token may split a character.

A special token is spelled by its name, so one that both vocabularies have needs no rule. Only the
tokens that start and end a text are matched by their role.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLTokenizer

from draftwire.errors import first_line
from draftwire.sampling.processors import Path

REMEMBERED = 2**16  # texts whose first token is known


class Vocabulary:
    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        try:
            self._splitter = LLTokenizer(
                tokenizer.backend_tokenizer.to_str(), eos_token=0, slices=[]
            )
        except (AttributeError, ValueError) as error:
            raise ValueError(
                f"its tokenizer differs from the target's, and that of {tokenizer.name_or_path}"
                f" cannot be translated: {first_line(error)}"
            ) from error
        tokens = range(self._splitter.vocab_size)
        self.spellings = [self._splitter.decode_bytes([token]) for token in tokens]
        self.added = frozenset(tokenizer.added_tokens_decoder)
        self.start: int | None = tokenizer.bos_token_id
        self.adds_start = tokenizer.encode("")[:1] == [self.start]
        # The tokenizer's own end token comes first.
        self.ends = sorted(
            (e for e in ends if e in tokens), key=lambda e: e != tokenizer.eos_token_id
        )

    def spell(self, token: int) -> bytes:
        """An embedding table may be padded with tokens that spell nothing."""
        return self.spellings[token] if token < len(self.spellings) else b""

    def split(self, text: bytes) -> Path:
        return tuple(self._splitter.tokenize_bytes(text))


class Dictionary:
    """Text is in the draft's spelling."""

    def __init__(self, draft: Vocabulary, target: Vocabulary) -> None:
        self.draft, self._target = draft, target
        self._sorted = sorted(target.spellings)
        known = {draft.spell(token) for token in draft.added}
        self._by_role: dict[int, bytes] = {}  # of the target's tokens that the draft lacks
        if target.start is not None and target.spell(target.start) not in known:
            self._by_role[target.start] = b""
        for token in target.ends:
            if draft.ends and target.spell(token) not in known:
                self._by_role[token] = draft.spell(draft.ends[0])
        target_ends = {target.spell(token) for token in target.ends}
        self._endings = {draft.spell(e) for e in draft.ends if target.ends} - target_ends
        self.next_token = lru_cache(REMEMBERED)(self._next_token)

    def text_of(self, tokens: Iterable[int]) -> bytes:
        """For tokens of the target."""
        return b"".join(self._by_role.get(each, self._target.spell(each)) for each in tokens)

    def may_grow(self, text: bytes) -> bool:
        """Whether more text may change its first token.

        It always may after half a character, and after a run of spaces, whose last may join a word.
        """
        if text.decode(errors="replace").endswith("\ufffd") or (text[1:] and text[-2:].isspace()):
            return True
        at = bisect_right(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    def _next_token(self, last: int, text: bytes) -> tuple[int | None, bool]:
        """The target's first token of `text`, and whether its `last` would stay apart from that."""
        if text in self._endings:
            return self._target.ends[0], True
        tokens = self._target.split(self._target.spell(last) + text)
        if len(tokens) > 1 and tokens[0] == last:
            return tokens[1], True
        return next(iter(self._target.split(text)), None), False


def differ_only_by_added_tokens(one: Any, other: Any) -> bool:
    """Then an id means the same to both, or is one that a draft can only guess wrongly."""
    added = {*one.added_tokens_decoder, *other.added_tokens_decoder}
    differing = one.get_vocab().items() ^ other.get_vocab().items()
    return all(token in added for _, token in differing)
