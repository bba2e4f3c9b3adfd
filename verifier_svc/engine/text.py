"""Turns an answer's tokens into text, and finds its stop strings."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from draftwire.protocol.tools import ToolCall

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
CONTEXT_TOKENS = 8
CHARACTER_TOKENS = 4  # the most that one character can span

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}


class TextStream:
    """Gives an answer's text piece by piece, holding back a character until it is whole.

    A token's text can depend on those before it (a leading space, for one), so new tokens are
    decoded behind the last ones that gave text. It takes a token at a time, which makes the
    text independent of how steps happened to group them.
    """

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], *, verbatim: bool = False, joins: bool = True
    ) -> None:
        """Some tokenizers drop a first space where no text precedes it, unless `verbatim`.

        An answer that `joins` its prompt, and is no new message, has all of that before it.
        """
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._held: list[int] = []
        # The context must neither start nor end inside a character.
        for start in reversed(range(len(prompt))[-CONTEXT_TOKENS:]):
            if UNFINISHED not in self._decode(prompt[start:]):
                self._shown = list(prompt[start:])
                break
        if not self._decode(self._shown) and (verbatim or (joins and self._decode(prompt))):
            self._shown = tokenizer.encode("a", add_special_tokens=False)

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if text and not text.endswith(UNFINISHED):
            self._shown, self._held = self._held, []
            return text
        # Little is ever held, or a long run of such tokens would take quadratic time.
        if not self._decode([token, token]):
            self._held.pop()
        elif len(self._held) == 2 * CHARACTER_TOKENS:
            settled, self._held = self._held[:CHARACTER_TOKENS], self._held[CHARACTER_TOKENS:]
            length = len(self._after(self._shown, settled))
            self._shown = settled
            return text[:length]
        return ""

    def rest(self) -> str:
        """What is held back."""
        return self._after(self._shown, self._held)

    def flush(self) -> str:
        """Lets through what is held back."""
        text = self.rest() if self._held else ""
        self._shown, self._held = self._held or self._shown, []
        return text

    def _after(self, context: list[int], tokens: list[int]) -> str:
        before, whole = self._decode(context), self._decode(context + tokens)
        # With byte fallback, one stray byte spoils the whole characters before it.
        is_spoiled = not (whole.startswith(before) or UNFINISHED in before)
        return self._decode(tokens) if is_spoiled else whole[len(before) :]

    def _decode(self, tokens: Sequence[int]) -> str:
        return decode(self._tokenizer, tokens, skip_special_tokens=True)


class Piece(NamedTuple):
    """What one token let through."""

    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class Reader:
    """Reads all of an answer as text. A chat's reader may take reasoning and calls out of it."""

    reasoning_tokens = 0
    has_calls = False

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream

    def read(self, token: int | None, *, is_last: bool) -> Piece:
        """An end token is given as None."""
        text = "" if token is None else self._stream.push(token)
        return Piece(text + self._stream.flush() if is_last else text)


class StopFinder:
    """Passes text on up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str, *, counts: bool) -> str:
        """A stop string that ends in this piece ends the text, if it `counts`."""
        text, old = self.held + piece, len(self.held)
        starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops}
        # The first to be completed, so that the cut does not depend on where tokens end.
        spans = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
        if spans and counts:
            self.held, self.found = "", True
            return text[: min(spans)[1]]
        safe = 0
        while safe < len(text) and not self._may_grow(text[safe:]):
            safe += 1
        self.held = text[safe:]
        return text[:safe]

    def _may_grow(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)


def piece_of(tokenizer: Any, token: int) -> bytes:
    """A token's bytes in the middle of a text, which may be part of a character."""
    once, twice = (decode(tokenizer, [token] * n, skip_special_tokens=False) for n in (1, 2))
    if UNFINISHED not in once:
        return twice[len(once) :].encode()
    name = tokenizer.convert_ids_to_tokens(token)
    if fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(fallback[1])
    return bytes(map(_BYTES.__getitem__, name)) if _BYTES.keys() >= {*name} else once.encode()


def decode(tokenizer: Any, tokens: Sequence[int], *, skip_special_tokens: bool) -> str:
    text: str = tokenizer.decode(
        tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )
    return text
