"""Logits processors: what bias, penalties, min_tokens and a grammar do at each node of a tree.

Every node is processed by its own path, as if that had been committed. It holds no tensors.
"""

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
        self._history = np.zeros(0, np.int64)
        # The grammar at the nodes below the token at `_root`.
        self._states: dict[Path, GrammarState] = {(): grammar} if grammar else {}
        self._root = prompt_length

    @property
    def active(self) -> bool:
        """Whether any row of the next tree needs processing."""
        is_needed = self._bias or self._repeats or self._counts or self._states
        return bool(is_needed) or self._too_short(())

    def for_row(self, path: Path, width: int) -> RowProcessors:
        """For a row of `width` logits. Only `allowed` is cut to that width."""
        sampling, repetition, penalty = self._rules.sampling, None, None
        if self._repeats:
            seen = np.unique(self._tokens_through(path))
            repetition = TokenValues(seen, np.full(len(seen), float(sampling.repetition_penalty)))
        if self._counts:
            answer = self._tokens_through(path)[self._prompt_length :]
            used, counts = np.unique(answer, return_counts=True)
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

    def _tokens_through(self, path: Path) -> NDArray[np.int64]:
        if added := self._tokens[len(self._history) :]:
            self._history = np.append(self._history, added)
        return np.append(self._history, np.array(path, np.int64))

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
        if committed := tuple(self._tokens[self._root :]):
            kept = max((each for each in self._states if each == committed[: len(each)]), key=len)
            self._states = {(): self._states[kept].after(committed[len(kept) :])}
            self._root = len(self._tokens)
        if path not in self._states:
            self._states[path] = self._state(path[:-1]).after(path[-1:])
        return self._states[path]
