"""The interface that every drafting method implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafter_svc.tree.automaton import Automaton
from drafter_svc.tree.builder import Guesses
from drafter_svc.tree.calibration import Calibration
from drafter_svc.tree.expansion import Growth
from drafter_svc.work import Work
from draftwire.protocol.speculation import FeatureNeeds, Prices, Welcome
from draftwire.sampling.processors import Path, Shaper
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import Tree


@dataclass(eq=False)
class Sequence:
    """The drafter's copy of a sequence. The engine keeps it current, and methods only read it."""

    tokens: list[int]  # committed; the last is the root of the next tree
    prompt_length: int
    rules: Rules
    cache_salt: str
    random: np.random.Generator  # for the draws of rejection sampling
    target: Welcome
    calibration: Calibration  # shared by all of a stream's sequences
    shaper: Shaper = field(init=False)  # set before a method is asked to work on the sequence
    lookup: Automaton | None = None  # over `tokens`, if lookup has a say; its own method keeps it
    step: int = 0
    budget: int = 0  # this and the next two are the last verdict's
    prices: Prices | None = None
    early_trees: int = 0
    due: bool = False  # whether a tree is
    tree: Tree = field(default_factory=Tree)  # the last one sent, until its verdict
    guessed: dict[Path, Guesses] = field(default_factory=dict)  # for the nodes expanded so far
    ready: bool = False
    catching_up: float = 0.0  # its share of the seconds
    traceparent: str = ""  # of its request
    work: Work | None = None  # what made `tree`, or until it is ready, the catching up so far

    @property
    def most_nodes(self) -> int:
        return min(self.budget, len(self.prices.nodes)) if self.prices else self.budget


class Drafter(ABC):
    """A drafting method. It runs on the model thread, and knows nothing of the stream."""

    tokenizer: Any = None  # without one, it guesses with no regard to a grammar
    tokenizer_fingerprint = ""
    features: FeatureNeeds | None = None
    hardware: tuple[str, ...] = ()  # as in the hello
    max_context: int  # the most tokens that a sequence and its tree may hold together

    def held_pages(self) -> int:
        """Of its KV cache, for the metrics. Any thread may ask."""
        return 0

    @abstractmethod
    def open(self, sequence: Sequence) -> None:
        """Takes a sequence on, without yet doing any work for it."""

    def take_features(self, sequence: Sequence, start: int, data: bytes) -> None:
        """Gets what `features` asked for: see Features in speculation.proto."""
        raise NotImplementedError

    def can_catch_up(self, sequence: Sequence) -> bool:
        """False while `catch_up` could only wait for features."""
        return True

    @abstractmethod
    def reserve(self, sequence: Sequence) -> bool:
        """Makes room for a sequence's tokens, and for any tree within its budget.

        It precedes `catch_up` and `draft`. After False, the sequence is closed and declined.
        """

    @abstractmethod
    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Does a short piece of work on new sequences, and returns those ready to draft."""

    @abstractmethod
    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        """One tree for each sequence, within its budget.

        Unless the sampling is repeatable, whether a node exists must not depend on its own
        token or on anything drawn after it. TreeBuilder sees to that.
        """

    def ahead(self, sequence: Sequence) -> Growth | None:
        """Makes room to grow `early_trees` trees below the last one. None if it cannot."""
        return None

    @abstractmethod
    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """Keeps the accepted nodes of the last tree, and forgets its others."""

    @abstractmethod
    def close(self, sequence: Sequence) -> None:
        """Frees all that is held for a sequence."""
