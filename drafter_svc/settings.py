"""The drafter's options."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from draftwire.errors import StartupError
from draftwire.sampling.tree import MAX_NODES
from draftwire.serving.secret import Secret
from draftwire.serving.tls import Tls
from draftwire.settings import PORTS, Host, ModelSettings, Option, require_range, require_ranges

PROPOSAL_TOKENS = 32  # a draft distribution is cut to this many of its likeliest tokens


class Method(StrEnum):
    MODEL = "model"
    SUFFIX = "suffix"
    NGRAM = "ngram"
    EAGLE3 = "eagle3"
    MTP = "mtp"
    PARD = "pard"
    DFLASH = "dflash"
    DFLASH2 = "dflash2"
    DSPARK = "dspark"
    SELF = "self"
    AUTO = "auto"


OF_THE_TARGET = Method.MTP, Method.SELF, Method.AUTO  # these need no other checkpoint


@dataclass(frozen=True)
class TreeLimits:
    """Caps, within which the verifier's prices size each tree, unless the budget is fixed."""

    max_depth: Annotated[int, Option("The most levels in a tree.", 1, MAX_NODES)] = 16
    max_children: Annotated[
        int, Option("The most children of a node; 1 gives a chain.", 1, PROPOSAL_TOKENS)
    ] = 4
    max_nodes: Annotated[
        int | None,
        Option(
            "The most nodes in a tree: 32, or depth + children - 1 for a fixed budget.",
            1,
            MAX_NODES,
        ),
    ] = None
    min_score: Annotated[
        float, Option("Leave out nodes whose estimated chance of acceptance is lower.", 0, 1)
    ] = 0.02
    fixed_budget: Annotated[
        bool, Option("Fill trees to these limits, whether or not it pays.", is_switch=True)
    ] = False

    def __post_init__(self) -> None:
        require_ranges(self)

    @property
    def nodes(self) -> int:
        """A fixed budget is by default one path of full depth, with one full set of siblings."""
        path = self.max_depth + self.max_children - 1
        return self.max_nodes or min(MAX_NODES, path if self.fixed_budget else max(path, 32))

    def most_expanded(self, budget: int) -> int:
        """How many nodes a draft may run. One keeps its slot even if better ones push it out."""
        levels = range(1, min(self.max_depth, budget))
        return sum(min(self.max_children**depth, budget - depth) for depth in levels)


@dataclass(frozen=True)
class LookupSettings:
    """How many of the last tokens must, and may, match an earlier place, and what is remembered."""

    min_match: int = 1
    max_match: int = 32
    memory: float = 100  # MB, for earlier answers

    def __post_init__(self) -> None:
        require_range("--max-match", self.max_match, 1, 1024)
        require_range("--min-match", self.min_match, 1, self.max_match)
        require_range("--lookup-memory", self.memory, 0, 16_000)


NGRAM = LookupSettings(min_match=2, max_match=4)


@dataclass(frozen=True)
class DrafterPorts:
    host: Host = "127.0.0.1"
    port: Annotated[int, Option("For health checks; 0 picks a free one.", *PORTS)] = 0
    http_port: Annotated[
        int | None, Option("For /health and /metrics. By default there is none.", *PORTS)
    ] = None

    def __post_init__(self) -> None:
        require_ranges(self)


@dataclass(frozen=True)
class DrafterSettings:
    model: ModelSettings  # its name is empty for a lookup method
    verifiers: tuple[str, ...] = ("127.0.0.1:50052",)
    method: Method | None = None  # by default, what the checkpoint is
    target: ModelSettings | None = None  # whose tokenizer and tables a head borrows
    feature_layers: tuple[int, ...] = ()  # by default, what the checkpoint says
    lookup: LookupSettings = field(default_factory=LookupSettings)
    with_lookup: bool = True
    limits: TreeLimits = field(default_factory=TreeLimits)
    rounds: bool = False  # the draft's weights, to the bits that suit its method
    bits: int | None = None  # in place of those
    ports: DrafterPorts = field(default_factory=DrafterPorts)
    tls: Tls | None = None  # of its own ports
    verifier_tls: Tls | None = None
    token: Secret | None = None
    follows_target: bool = False  # the target has loaded already
    target_ranks: int = 1  # over which the target is split, if that is known

    def __post_init__(self) -> None:
        for address in self.verifiers:
            host, _, port = address.rpartition(":")
            has_port = port.isdecimal() and 0 < int(port) <= 65535
            if host != "unix" and not (re.fullmatch(r"[\w.-]+|\[.+\]", host) and has_port):
                raise StartupError(f"--verifier must be HOST:PORT, not {address!r}")
        if self.bits not in (None, 4, 5, 8):
            raise StartupError(f"--draft-bits must be 4, 5 or 8, not {self.bits}")
        if self.is_lookup and self.model.name:
            raise StartupError(f"--method {self.method} takes no --draft-model")
        if not (self.is_lookup or self.model.name):
            option = "--model" if self.method in OF_THE_TARGET else "--draft-model"
            raise StartupError(f"--method {self.method} needs {option}")
        if self.is_lookup and not self.with_lookup:
            raise StartupError("--no-lookup needs --draft-model")

    def bits_for(self, method: Method) -> int | None:
        if self.bits or method == Method.SELF:
            return self.bits or 4
        return (5 if method == Method.MODEL else 8) if self.rounds else None

    @property
    def is_lookup(self) -> bool:
        return self.method in (Method.SUFFIX, Method.NGRAM)

    @property
    def name(self) -> str:
        return self.model.name or f"{self.method} lookup"
