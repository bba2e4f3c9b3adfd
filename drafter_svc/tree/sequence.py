"""The drafter's copy of a sequence."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from drafter_svc.lookup.index import Index
from drafter_svc.tree.builder import Candidates
from drafter_svc.tree.calibration import Calibration
from drafter_svc.work import Work
from draftwire.protocol.speculation import Mode, Prices, Welcome
from draftwire.sampling.processors import LogitsProcessor, Path
from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import Tree


class Phase(Enum):
    PREFILLING = auto()
    IDLE = auto()  # until a verdict asks for a tree
    DUE = auto()  # the verifier waits for its tree


@dataclass(eq=False)
class Sequence:
    """The engine keeps it current, and methods only read it."""

    tokens: list[int]  # committed; the last is the root of the next tree
    prompt_length: int
    rules: Rules
    cache_salt: str
    random: np.random.Generator  # for the draws of rejection sampling
    target: Welcome
    calibration: Calibration  # shared by all of a stream's sequences
    mode: Mode = Mode.MODEL
    prediction: tuple[int, ...] = ()
    processor: LogitsProcessor = field(init=False)  # set before a method works on the sequence
    lookup: Index | None = None  # over `tokens`, if lookup has a say; its own method keeps it
    step: int = 0
    budget: int = 0  # this and the next two are the last verdict's
    prices: Prices | None = None
    early_trees: int = 0
    phase: Phase = Phase.PREFILLING
    tree: Tree = field(default_factory=Tree)  # the last one sent, until its verdict
    candidates: dict[Path, Candidates] = field(default_factory=dict)  # of the expanded nodes
    features_end: int = 0  # the position after the last that has come
    prefill_seconds: float = 0.0  # its share of the passes that it was in
    traceparent: str = ""  # of its request
    work: Work | None = None  # what made `tree`, or its prefill so far

    @property
    def most_nodes(self) -> int:
        return min(self.budget, len(self.prices.nodes)) if self.prices else self.budget


Parent = tuple[Sequence, Path]  # a node, by the tokens that lead to it
