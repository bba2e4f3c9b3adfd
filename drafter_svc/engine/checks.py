"""What a verifier's events must satisfy. A step serves all verifiers, so none may fail in one."""

import math
from collections.abc import Collection

from drafter_svc.methods.base import Drafter
from drafter_svc.tree.sequence import Phase, Sequence
from draftwire.errors import ProtocolError
from draftwire.protocol.speculation import (
    Close,
    Features,
    Mode,
    Open,
    Verdict,
    VerifierEvent,
    Welcome,
    fed_row_bytes,
)
from draftwire.sampling.tree import MAX_NODES, ROOT


def check(event: VerifierEvent, known: Sequence | None, drafter: Drafter, target: Welcome) -> None:
    """`known` is the sequence that has the event's id. It notes how far its features have come."""
    match event:
        case Open():
            _require(not known, "a sequence was opened twice")
            _check_open(event, drafter, target)
        case Features() if known:
            _check_features(event, known, fed_row_bytes(drafter.features, drafter.kv, target.kv))
        case Verdict() if known:
            _check_verdict(event, known)
        case Close() if known:
            _require_tokens(event.tokens, target)


def _check_open(event: Open, drafter: Drafter, target: Welcome) -> None:
    rules = event.rules
    _require(event.mode in drafter.modes, "a sequence is in a mode that was not offered")
    _require(0 < event.prompt_length <= len(event.tokens), "a prompt's length is impossible")
    _require(min(rules.sample_index, rules.min_tokens) >= 0, "a count is negative")
    for tokens in (event.tokens, event.prediction, rules.sampling.logit_bias):
        _require_tokens(tokens, target)
    _require(min(rules.end_tokens, default=0) >= 0, "an end token is negative")


def _check_features(event: Features, sequence: Sequence, row_bytes: int) -> None:
    """They may be a step ahead of the verdicts, and never repeat, which bounds their memory."""
    _require(row_bytes and sequence.mode is Mode.MODEL, "features were not asked for")
    rows, rest = len(event.data), 0
    if isinstance(event.data, bytes):
        rows, rest = divmod(rows, row_bytes)
    _require(rows and not rest, "features are not whole rows")
    last_start = len(sequence.tokens) + MAX_NODES - rows
    _require(sequence.features_end <= event.start <= last_start, "features are out of place")
    sequence.features_end = event.start + rows


def _check_verdict(verdict: Verdict, sequence: Sequence) -> None:
    parents, path = sequence.tree.parents, verdict.path
    is_path = all(
        0 <= node < len(parents) and parents[node] == above
        for above, node in zip((ROOT, *path), path, strict=False)
    )
    _require(is_path, "a verdict's path is not in its tree")
    _require(verdict.tokens, "a verdict has no token of the target's")
    _require_tokens(verdict.tokens, sequence.target)
    _require(0 <= verdict.node_budget <= MAX_NODES, "a budget is out of range")
    is_ready = sequence.phase is not Phase.PREFILLING
    _require(is_ready or not verdict.node_budget, "a budget came before its sequence was ready")
    _require(0 <= verdict.early_trees <= MAX_NODES * is_ready, "early_trees is out of range")
    if prices := verdict.prices:
        _require(all(0 <= e < math.inf for e in (*prices.nodes, prices.second)), "a price is wrong")


def _require_tokens(tokens: Collection[int], target: Welcome) -> None:
    is_within = not tokens or (min(tokens) >= 0 and max(tokens) < target.vocab_size)
    _require(is_within, "a token is outside the vocabulary")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ProtocolError(fault)
