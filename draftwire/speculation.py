"""What a drafter and a verifier tell each other; speculation.proto is the reference."""

from dataclasses import dataclass

from draftwire.rules import Rules
from draftwire.tree import Tree

PROTOCOL_VERSION = 1


@dataclass(frozen=True)
class Hello:
    tokenizer_fingerprint: str
    max_context: int
    max_sequences: int
    max_nodes: int
    protocol_version: int = PROTOCOL_VERSION


@dataclass(frozen=True)
class Welcome:
    model: str
    vocab_size: int
    max_nodes: int
    max_proposal_tokens: int


@dataclass(frozen=True)
class Open:
    sequence_id: int
    tokens: tuple[int, ...]
    prompt_length: int
    rules: Rules
    cache_salt: str


@dataclass(frozen=True)
class Verdict:
    sequence_id: int
    step: int
    path: tuple[int, ...]
    tokens: tuple[int, ...]
    node_budget: int


@dataclass(frozen=True)
class Close:
    sequence_id: int


@dataclass(frozen=True)
class Ready:
    sequence_id: int


@dataclass(frozen=True)
class Draft:
    """A tree, addressed to the verdict that asked for it."""

    sequence_id: int
    step: int
    tree: Tree


@dataclass(frozen=True)
class Decline:
    sequence_id: int


VerifierEvent = Open | Verdict | Close
DrafterEvent = Ready | Draft | Decline
