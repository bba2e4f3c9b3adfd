"""The interface that every drafting method implements."""

from abc import ABC, abstractmethod
from typing import Any

from drafter_svc.tree.expansion import CandidateSource
from drafter_svc.tree.sequence import Sequence
from draftwire.protocol.speculation import FeatureNeeds, KvFormat, Mode
from draftwire.sampling.tree import Tree


class Drafter(ABC):
    """A drafting method. It runs on the model thread, and knows nothing of the stream."""

    tokenizer: Any = None  # without one, it drafts with no regard to a grammar
    tokenizer_fingerprint = ""
    features: FeatureNeeds | None = None
    kv: KvFormat | None = None  # this and the next three are as in the hello
    hardware: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = (Mode.MODEL,)
    cache_tokens = 0
    max_context: int  # the most tokens that a sequence and its tree may hold together

    def held_pages(self) -> int:
        """Of its KV cache, for the metrics. Any thread may ask."""
        return 0

    @abstractmethod
    def open(self, sequence: Sequence) -> None:
        """Takes a sequence on, without yet doing any work for it."""

    def take_features(self, sequence: Sequence, start: int, data: Any) -> None:
        """Gets what `features` or `kv` asked for: see Features in speculation.proto."""
        raise NotImplementedError

    def can_prefill(self, sequence: Sequence) -> bool:
        """False while `prefill` could only wait for features."""
        return True

    @abstractmethod
    def reserve(self, sequence: Sequence) -> bool:
        """Makes room for a sequence's tokens, and for any tree within its budget.

        It precedes `prefill` and `draft`. After False, the sequence is closed and declined.
        """

    @abstractmethod
    def prefill(self, sequences: list[Sequence]) -> list[Sequence]:
        """Does a short piece of work on new sequences, and returns those ready to draft."""

    @abstractmethod
    def draft(self, sequences: list[Sequence]) -> list[Tree]:
        """One tree for each sequence, within its budget.

        Unless the sampling is repeatable, whether a node exists must not depend on its own
        token or on anything drawn after it. TreeBuilder sees to that.
        """

    def ahead(self, sequence: Sequence) -> CandidateSource | None:
        """Makes room to expand `early_trees` trees below the last one. None if it cannot."""
        return None

    @abstractmethod
    def rollback(self, sequence: Sequence, path: tuple[int, ...]) -> None:
        """Keeps the accepted nodes of the last tree, and forgets its others."""

    @abstractmethod
    def close(self, sequence: Sequence) -> None:
        """Frees all that is held for a sequence."""
