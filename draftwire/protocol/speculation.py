"""What a drafter and a verifier tell each other; speculation.proto is the reference."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from draftwire.sampling.rules import Rules
from draftwire.sampling.tree import Tree

PROTOCOL_VERSION = 1
MAX_FEATURE_LAYERS = 64


class Mode(IntEnum):
    """A way to draft a sequence. The numbers are the wire's, and the first is preferred."""

    MODEL = 1
    LOOKUP = 2


@dataclass(frozen=True)
class FeatureNeeds:
    """Layer k is the residual stream after k layers, and one more is the final norm's."""

    layers: tuple[int, ...]
    target_layers: int
    width: int

    @property
    def row_bytes(self) -> int:
        return 2 * len(self.layers) * self.width


@dataclass(frozen=True)
class KvFormat:
    """Two models of the same format can use each other's KV."""

    fingerprint: str
    row_bytes: int


@dataclass(frozen=True)
class Hello:
    tokenizer_fingerprint: str
    max_context: int
    max_sequences: int
    max_nodes: int
    protocol_version: int = PROTOCOL_VERSION
    features: FeatureNeeds | None = None
    fixed_budget: bool = False
    hardware: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = (Mode.MODEL,)
    cache_tokens: int = 0
    kv: KvFormat | None = None


@dataclass(frozen=True)
class Welcome:
    model: str
    vocab_size: int
    max_nodes: int
    max_proposal_tokens: int
    prefix_cache: bool = False
    kv: KvFormat | None = None


def fed_row_bytes(
    features: FeatureNeeds | None, own: KvFormat | None, targets: KvFormat | None
) -> int:
    """Of each position in a drafter's Features, or 0 if it gets none."""
    if features:
        return features.row_bytes
    return own.row_bytes if own and own == targets else 0


@dataclass(frozen=True)
class Open:
    sequence_id: int
    tokens: tuple[int, ...]
    prompt_length: int
    rules: Rules
    cache_salt: str
    traceparent: str = ""
    mode: Mode = Mode.MODEL
    prediction: tuple[int, ...] = ()


@dataclass(frozen=True)
class Features:
    """`data` leaves as a function that waits for a buffer, and arrives as bytes.

    Within a process it is a tensor, which stays on the target's device.
    """

    sequence_id: int
    start: int
    data: Any


@dataclass(frozen=True)
class Prices:
    """In tokens: of a tree's best node, its second best and so on, and of a second of drafting."""

    nodes: tuple[float, ...]
    second: float


class Verdict(NamedTuple):
    sequence_id: int
    step: int
    path: tuple[int, ...]
    tokens: tuple[int, ...]
    node_budget: int
    prices: Prices | None = None
    early_trees: int = 0
    traceparent: str = ""


@dataclass(frozen=True)
class Close:
    sequence_id: int
    traceparent: str = ""
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Ready:
    sequence_id: int
    seconds: float = 0.0


class Draft(NamedTuple):
    """A tree, addressed to the verdict that asked for it, or is assumed to."""

    sequence_id: int
    step: int
    tree: Tree
    assumed: tuple[int, ...] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class Decline:
    sequence_id: int


@dataclass(frozen=True)
class Match:
    """Lookup is sure of how a sequence that has no budget goes on."""

    sequence_id: int


@dataclass(frozen=True)
class Crowding:
    """How many sequences the drafter has open for other verifiers."""

    sequences: int


VerifierEvent = Open | Features | Verdict | Close
DrafterEvent = Ready | Draft | Decline | Match | Crowding
