"""The drafter's options."""

from dataclasses import dataclass, field
from enum import StrEnum

from draftwire.errors import StartupError
from draftwire.settings import ModelSettings, require_range
from draftwire.tree import MAX_NODES

PROPOSAL_TOKENS = 32  # a draft distribution is cut to this many of its likeliest tokens


class Method(StrEnum):
    MODEL = "model"


@dataclass(frozen=True)
class TreeLimits:
    max_depth: int = 4
    max_children: int = 2
    max_nodes: int | None = None
    min_score: float = 0.1

    def __post_init__(self) -> None:
        require_range("--max-depth", self.max_depth, 1, MAX_NODES)
        require_range("--max-children", self.max_children, 1, PROPOSAL_TOKENS)
        require_range("--max-nodes", self.max_nodes, 1, MAX_NODES)
        require_range("--min-score", self.min_score, 0, 1)

    @property
    def nodes(self) -> int:
        """By default, one path of full depth with one full set of siblings on it."""
        return self.max_nodes or min(MAX_NODES, self.max_depth + self.max_children - 1)


@dataclass(frozen=True)
class DrafterSettings:
    model: ModelSettings
    verifier: str = "127.0.0.1:50052"
    method: Method = Method.MODEL
    limits: TreeLimits = field(default_factory=TreeLimits)
    host: str = "127.0.0.1"
    port: int = 0

    def __post_init__(self) -> None:
        require_range("--port", self.port, 0, 65535)
        host, _, port = self.verifier.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) <= 65535):
            raise StartupError(f"--verifier must be HOST:PORT, not {self.verifier!r}")
