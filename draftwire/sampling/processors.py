"""Logits processors: what bias, penalties, min_tokens and a grammar do at each node of a tree.

Every node is processed by its own path, as if that had been committed. It holds no tensors.
"""

from array import array
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwire.sampling.rules import Rules

if TYPE_CHECKING:
    from draftwire.sampling.grammar.state import GrammarState

Path = tuple[int, ...]  # the tokens from the root's child down to a node; empty for the root


class TokenValues(NamedTuple):
    """One number for each of some distinct tokens."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float64]


class RowProcessors(NamedTuple):
    """The changes to one row of logits, in the order they are made."""

    bias: TokenValues | None = None  # added
    repetition: TokenValues | None = None  # divides a positive logit, and multiplies a negative one
    penalty: TokenValues | None = None  # added
    allowed: NDArray[np.bool_] | None = None


class Score(NamedTuple):
    """A token's log probability, and the likeliest (token, log probability) pairs beside it."""

    logprob: float
    top: list[tuple[int, float]]


class Tally:
    """How often each token occurs in a list that only grows, from `start` on."""

    def __init__(self, tokens: list[int], start: int) -> None:
        self._tokens, self._end = tokens, start
        self._places: dict[int, int] = {}  # in the two arrays
        self._distinct, self._counts = array("q"), array("d")

    def through(self, path: Path) -> TokenValues:
        """With the path's tokens counted too. Each committed token is read only once."""
        for token in self._tokens[self._end :]:
            if (place := self._places.setdefault(token, len(self._places))) == len(self._counts):
                self._distinct.append(token)
                self._counts.append(0)
            self._counts[place] += 1
        self._end = len(self._tokens)
        distinct, counts = self._distinct[:], self._counts[:]
        for token, count in Counter(path).items():
            if token in self._places:
                counts[self._places[token]] += count
            else:
                distinct.append(token)
                counts.append(count)
        return TokenValues(np.frombuffer(distinct, np.int64), np.frombuffer(counts, np.float64))


class LogitsProcessor:
    """Follows one sequence. `tokens` is the sequence's own list, which only grows."""

    def __init__(
        self,
        rules: Rules,
        tokens: list[int],
        prompt_length: int,
        grammar: "GrammarState | None" = None,
    ) -> None:
        self._rules, self._tokens, self._prompt_length = rules, tokens, prompt_length
        sampling, bias = rules.sampling, rules.sampling.logit_bias
        self._bias = (
            TokenValues(np.array([*bias]), np.array([*bias.values()], float)) if bias else None
        )
        self._repeats = sampling.repetition_penalty != 1
        self._counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._ends = np.array([*rules.end_tokens], np.int64)
        self._seen, self._answered = Tally(tokens, 0), Tally(tokens, prompt_length)
        # The grammar at the nodes below the token at `_root`.
        self._states: dict[Path, GrammarState] = {(): grammar.after(())} if grammar else {}
        self._root = prompt_length
        self._tip: Path = ()  # the last of those nodes to be asked for

    @property
    def active(self) -> bool:
        """Whether any row of the next tree needs processing."""
        is_needed = self._bias or self._repeats or self._counts or self._states
        return bool(is_needed) or self._too_short(())

    def for_row(self, path: Path, width: int) -> RowProcessors:
        """For a row of `width` logits. Only `allowed` is cut to that width."""
        sampling, repetition, penalty = self._rules.sampling, None, None
        if self._repeats:
            seen = self._seen.through(path).tokens
            repetition = TokenValues(seen, np.full(len(seen), float(sampling.repetition_penalty)))
        if self._counts:
            used, counts = self._answered.through(path)
            penalty = TokenValues(
                used, -sampling.presence_penalty - sampling.frequency_penalty * counts
            )
        return RowProcessors(self._bias, repetition, penalty, self._allowed(path, width))

    def dead_end(self, width: int) -> str | None:
        """Why no token may follow the committed ones, if so."""
        allowed = self._allowed((), width)
        if allowed is None or allowed.any():
            return None
        if self._states and (failure := self._state(()).failure):
            return f"its guide failed ({failure.splitlines()[0][:200]})"
        return "its guide or min_tokens allows no token"

    def _too_short(self, path: Path) -> bool:
        return len(self._tokens) + len(path) - self._prompt_length < self._rules.min_tokens

    def _allowed(self, path: Path, width: int) -> NDArray[np.bool_] | None:
        too_short, ends = self._too_short(path), self._ends[self._ends < width]
        state = self._state(path) if self._states else None
        if not (state or too_short):
            return None
        allowed = state.allowed(width) if state else np.ones(width, np.bool_)
        if too_short:
            allowed[ends] = False
        # A grammar that has nothing more to say outranks min_tokens.
        if state and state.is_complete and not (too_short and allowed.any()):
            allowed[ends] = True
        return allowed

    def _state(self, path: Path) -> "GrammarState":
        """Committed tokens take no copy of the matcher, and a branch of a tree takes one."""
        if committed := self._tokens[self._root :]:
            self._states, self._tip = {(): self._states[()].advance(committed)}, ()
            self._root = len(self._tokens)
        if path not in self._states:
            if self._tip and self._tip == path[:-1]:
                self._states[path] = self._states[self._tip].advance(path[-1:])
            else:
                self._states[path] = self._states[()].after(path)
            self._tip = path
        return self._states[path]
