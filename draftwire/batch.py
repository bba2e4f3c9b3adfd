"""The rows of one forward pass."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """One sequence's rows: committed tokens from position `start`, then nodes of a tree."""

    pages: tuple[int, ...]
    tokens: tuple[int, ...]
    start: int
    branches: tuple[tuple[int, ...], ...]  # for each node, its slot and then its ancestors'
    logit_rows: int  # how many of the last rows need logits

    @property
    def committed(self) -> int:
        """How many of the sequence's slots hold committed tokens after this pass."""
        return self.start + len(self.tokens) - len(self.branches)
