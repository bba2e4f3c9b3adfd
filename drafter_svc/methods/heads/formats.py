"""What the configurations of heads have in common, in every layout."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from drafter_svc.methods.heads.tensors import Target, Tensors

log = logging.getLogger(__name__)

Json = dict[str, Any]


def layer_config(config: Json, target: Target) -> Any:
    """The transformers configuration of the head's layers. Refuses one made for another target."""
    fields = dict(config.get("transformer_layer_config") or config)
    family = fields.pop("model_type", "qwen3")
    if family not in ("llama", "qwen3"):
        raise ValueError(f"its layers are of type {family}, not llama or qwen3")
    layers = AutoConfig.for_model(family, **fields)
    # transformers drops the window of a qwen3 model that does not also set use_sliding_window.
    layers.sliding_window = fields.get("sliding_window")

    width = config.get("target_hidden_size") or layers.hidden_size
    target.require("hidden size", width, target.width)
    target.require("vocabulary size", layers.vocab_size, target.vocab_size)
    target.require("layer count", config.get("num_target_layers") or target.layers, target.layers)
    made_for = (config.get("speculators_config") or {}).get("verifier") or {}
    ours = target.checkpoint.config.architectures
    # Older trainers wrote Llama's name whatever the target was.
    if ours and made_for.get("architectures") not in (None, [], ["LlamaForCausalLM"]):
        target.require("architecture", made_for["architectures"][0], ours[0])
    # A head also serves fine-tunes and copies of its target, so the name proves nothing.
    if made_for.get("name_or_path") not in (None, target.checkpoint.name):
        log.warning("this draft was made for %s", made_for["name_or_path"])
    return layers


def checked_taps(taps: list[int] | tuple[int, ...], target: Target) -> tuple[int, ...]:
    if not all(0 <= tap <= target.layers for tap in taps):
        raise ValueError(
            f"it needs the states after {list(taps)} layers,"
            f" and {target.checkpoint.name} has {target.layers}"
        )
    return tuple(taps)


def draft_vocabulary(tensors: Tensors, size: int, target: Target) -> Tensor | None:
    """The target's id for each of the head's outputs, or None if they are the same."""
    if size == target.vocab_size and "d2t" not in tensors:
        return None
    ids = torch.arange(size) + tensors.take("d2t", size).long()
    is_valid = bool((ids.diff() > 0).all() and ids[0] >= 0 and ids[-1] < target.vocab_size)
    if "t2d" in tensors:
        kept = tensors.take("t2d", target.vocab_size).nonzero()[:, 0]
        is_valid = is_valid and (size == target.vocab_size or torch.equal(kept, ids))
    if not is_valid:
        raise ValueError("its d2t does not give rising token ids that agree with its t2d")
    return None if size == target.vocab_size else ids
