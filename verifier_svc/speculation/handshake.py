"""What a verifier answers to a drafter's hello."""

import threading
from typing import TYPE_CHECKING

from draftwire.models.memory import Neighbour
from draftwire.protocol.speculation import MAX_FEATURE_LAYERS, PROTOCOL_VERSION, Hello, Welcome
from draftwire.sampling.tree import MAX_NODES, MAX_PROPOSAL_TOKENS

if TYPE_CHECKING:
    from draftwire.models.runner import ModelRunner


class EarlyHellos:
    """Those that come while the target loads. A drafter says hello once it has loaded itself."""

    def __init__(self, *, awaits_one: bool) -> None:
        self._hellos, self._awaits_one, self._has_any = set[Hello](), awaits_one, threading.Event()

    def add(self, hello: Hello) -> None:
        """Any thread may."""
        self._hellos.add(hello)
        self._has_any.set()

    def as_neighbour(self, target: "ModelRunner") -> Neighbour:
        """For the target's memory plan, and so that its first graphs keep the right states."""
        if self._awaits_one:
            self._has_any.wait()
        fitting = [each for each in self._hellos.copy() if not mismatch(each, target)]
        layers = {layer for each in fitting if each.features for layer in each.features.layers}
        return Neighbour(
            has_loaded=bool(fitting), is_only=self._awaits_one, aux_layers=tuple(sorted(layers))
        )


def welcome_of(target: "ModelRunner") -> Welcome:
    return Welcome(
        target.checkpoint.name,
        target.vocab_size,
        MAX_NODES,
        MAX_PROPOSAL_TOKENS,
        target.pool.caching,
        target.kv_format,
    )


def mismatch(hello: Hello, target: "ModelRunner") -> str | None:
    """Why this drafter can never work for this target, if it cannot."""
    model, layers, width = target.checkpoint.name, target.depth, target.width
    if hello.protocol_version != PROTOCOL_VERSION:
        return f"the drafter speaks protocol {hello.protocol_version}, not {PROTOCOL_VERSION}"
    if hello.tokenizer_fingerprint not in ("", target.checkpoint.tokenizer_fingerprint):
        return (
            f"the draft model's tokenizer differs from that of the target, {model}: to translate,"
            " the drafter needs --method model, and that target as its --model"
        )
    if not hello.max_nodes:
        return "the drafter's hello allows no nodes"
    if not (needs := hello.features):
        return None
    if (needs.target_layers, needs.width) != (layers, width):
        return (
            f"the draft is for a target of {needs.target_layers} layers of width {needs.width},"
            f" and {model} has {layers} of width {width}"
        )
    if not 0 < len(needs.layers) <= MAX_FEATURE_LAYERS or max(needs.layers) > layers + 1:
        return f"the drafter must ask for 1 to {MAX_FEATURE_LAYERS} of layers 0 to {layers + 1}"
    return None
