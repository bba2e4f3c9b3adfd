"""What the checkpoints of heads have in common, in every layout."""

import logging
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from drafter_svc.methods.heads.target import Target
from draftwire.models.attention import IMPLEMENTATION
from draftwire.weights.loader import Stored, Weights
from draftwire.weights.naming import Naming
from draftwire.weights.repository import Progress, Repository

log = logging.getLogger(__name__)

Json = dict[str, Any]


class HeadNaming(Naming):
    """Gives the names of the speculators layout."""

    def names(self, stored: str) -> tuple[str, ...]:
        name = stored.removeprefix("model.").replace("midlayer.", "layers.0.")
        if name.startswith(("verifier_", "confidence_head.")) or "rotary_emb." in name:
            return ()
        return (f"{name}.weight" if name.endswith("_codebook") else name,)


def head_weights(repository: Repository, progress: Progress) -> Weights:
    return Weights(progress).add(repository, HeadNaming(), pickles=True)


def layer_config(config: Json, weights: Weights, target: Target) -> Any:
    """The transformers configuration of the head's layers. Refuses one made for another target."""
    fields = dict(config.get("transformer_layer_config") or config)
    family = fields.pop("model_type", "qwen3")
    # DeepSpec keeps the target's config, whatever its type, for layers that are Qwen3's.
    if "Qwen3DSparkModel" in (config.get("architectures") or ()):
        family = "qwen3"
    if family not in ("llama", "qwen2", "qwen3"):
        raise ValueError(f"its layers are of type {family}, not llama, qwen2 or qwen3")
    # Trainers may copy the target's depth, so the tensors decide.
    depth = next(n for n in count(1) if f"layers.{n}.input_layernorm.weight" not in weights)
    fields |= {"num_hidden_layers": depth, "attention_bias": False, "mlp_bias": False}
    kinds = fields.pop("layer_types", None)
    fields |= {
        e: _text_rope(fields[e]) for e in ("rope_parameters", "rope_scaling") if fields.get(e)
    }
    layers = AutoConfig.for_model(family, **fields, attn_implementation=IMPLEMENTATION)
    # transformers drops the window of a qwen model that does not also set use_sliding_window.
    layers.sliding_window = fields.get("sliding_window")
    if kinds:
        layers.layer_types = kinds[:depth]

    width = config.get("target_hidden_size") or layers.hidden_size
    target.require("hidden size", width, target.width)
    target.require("vocabulary size", layers.vocab_size, target.vocab_size)
    target.require("layer count", config.get("num_target_layers") or target.layers, target.layers)
    made_for = (config.get("speculators_config") or {}).get("verifier") or {}
    ours = target.checkpoint.config.get_text_config().architectures
    # Older trainers wrote Llama's name whatever the target was.
    if ours and made_for.get("architectures") not in (None, [], ["LlamaForCausalLM"]):
        # A text model is named in one way alone, and in another as a part of a multimodal one.
        families = (each[0].partition("For")[0] for each in (made_for["architectures"], ours))
        target.require("architecture", *families)
    # A head also serves fine-tunes and copies of its target, so the name proves nothing.
    if made_for.get("name_or_path") not in (None, target.checkpoint.name):
        log.warning("this draft was made for %s", made_for["name_or_path"])
    return layers


def whole_number(
    config: Json, name: str, default: int, *, least: int = 1, most: int | None = None
) -> int:
    value = config.get(name, default)
    if type(value) is not int or not least <= value <= (most or value):
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise ValueError(f"its {name} is {value!r}, not a whole number {limits}")
    return value


def draft_vocabulary(weights: Weights, size: int, target: Target) -> Tensor | None:
    """The target's id for each of the head's outputs, or None if they are the same."""
    if "d2t" not in weights and (size == target.vocab_size or "lm_head.weight" not in weights):
        return None
    ids = torch.arange(size) + weights.read(Stored("d2t", (size,), is_float=False)).long()
    is_valid = bool((ids.diff() > 0).all() and ids[0] >= 0 and ids[-1] < target.vocab_size)
    if "t2d" in weights:
        kept = weights.read(Stored("t2d", (target.vocab_size,), is_float=False)).nonzero()[:, 0]
        is_valid = is_valid and (size == target.vocab_size or torch.equal(kept, ids))
    if not is_valid:
        raise ValueError("its d2t does not give rising token ids that agree with its t2d")
    return None if size == target.vocab_size else ids


def _text_rope(rope: Json) -> Json:
    """From RoPE's settings as a trainer has copied them from the target.

    For text, all the axes of a multimodal RoPE have the same position, which makes it the plain
    one. Of settings for each type of layer, speculators uses the windowed layers' throughout.
    """
    rope = rope.get("sliding_attention") or rope
    own = {name: each for name, each in rope.items() if not name.startswith("mrope_")}
    return {name: "default" if each == "mrope" else each for name, each in own.items()}
