"""The model types that we run: which of their options we cannot, and how they name tensors."""

import re
from collections.abc import Iterator
from typing import Any

from draftwire.models.blueprint import Activation

# For each type, the option that names its activation.
FAMILIES = {
    "gemma2": "hidden_activation",
    "gemma3_text": "hidden_activation",
    "glm4_moe": "hidden_act",
    "gpt2": "activation_function",
    "llama": "hidden_act",
    "mistral": "hidden_act",
    "mixtral": "hidden_act",
    "qwen2": "hidden_act",
    "qwen3": "hidden_act",
    "qwen3_moe": "hidden_act",
}
MULTIMODAL = ("gemma3",)  # of these, the text model runs
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
# The other kinds change with the longest sequence in the batch.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")

# From names as they are published to those of a blueprint.
RENAMES = {
    "gemma3_text": {
        r"^(language_model\.model|model\.language_model)\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
    },
    "gpt2": {r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."},
    "mixtral": {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
}
# Rotary frequencies and causal masks, which follow from the config, and the parts for images.
UNUSED = re.compile(
    r"inv_freq$|\.attn\.(masked_)?bias$|^(model\.)?(vision_tower|multi_modal_projector)\."
)


def text_config(config: Any) -> Any:
    """The configuration of the model that we run. Raises ValueError if we cannot run it exactly."""
    text = config
    if config.model_type in MULTIMODAL:
        text = config.text_config
        text.tie_word_embeddings = bool(config.tie_word_embeddings)
        text.dtype = text.dtype or config.dtype
        text.eos_token_id = getattr(config, "eos_token_id", None) or text.eos_token_id
    if reason := next(_objections(config, text), None):
        raise ValueError(reason)
    return text


def activation(config: Any) -> Activation:
    return ACTIVATIONS[getattr(config, FAMILIES[config.model_type])]


def tensor_name(config: Any, stored: str) -> str | None:
    """A blueprint's name for a stored tensor, or None if it plays no part in the logits."""
    if UNUSED.search(stored):
        return None
    for pattern, replacement in RENAMES.get(config.model_type, {}).items():
        stored = re.sub(pattern, replacement, stored)
    return stored


def is_prediction_layer(config: Any, name: str) -> bool:
    """Whether a tensor is of the layers that GLM-4.5 keeps after its last, for drafting."""
    layer = re.match(r"model\.layers\.(\d+)\.", name) if config.model_type == "glm4_moe" else None
    return bool(layer and 0 <= int(layer[1]) - config.num_hidden_layers < config.num_mtp_layers)


def _objections(whole: Any, config: Any) -> Iterator[str]:
    if config.model_type not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *MULTIMODAL]))
        yield f"its type is {config.model_type}, not one of {known}"
    if any(getattr(each, "quantization_config", None) for each in (whole, config)):
        yield "it is quantised"
    if (name := getattr(config, FAMILIES[config.model_type])) not in ACTIVATIONS:
        yield f"its activation is {name}, not one of {', '.join(ACTIVATIONS)}"
    yield from _attention_objections(config)
    yield from _cap_objections(whole, config)

    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else ropes.values():
        if (kind := rope["rope_type"]) not in STATIC_ROPE:
            yield f"its {kind} RoPE would make an answer depend on the batch"
    experts = getattr(config, "num_local_experts", 0)
    if experts and not 0 < config.num_experts_per_tok <= experts:
        yield f"its num_experts_per_tok is {config.num_experts_per_tok}, with {experts} experts"
    if config.model_type == "glm4_moe":
        size, spare = divmod(experts, config.n_group)
        enough = config.num_experts_per_tok <= size * config.topk_group <= experts
        if spare or size < 2 or not enough:
            yield f"its n_group and topk_group do not suit its {experts} experts"


def _attention_objections(config: Any) -> Iterator[str]:
    if getattr(config, "use_bidirectional_attention", False):
        yield "its use_bidirectional_attention lets a token see later ones"
    if not getattr(config, "is_causal", True):
        yield "its is_causal is false, which lets a token see later ones"
    if getattr(config, "add_cross_attention", False):
        yield "its add_cross_attention needs an encoder"
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        yield f"its layer_types has {min(unknown)}"
    if "sliding_attention" in kinds and (getattr(config, "sliding_window", None) or 0) < 1:
        yield "its layer_types has sliding_attention, but it has no sliding_window"


def _cap_objections(whole: Any, config: Any) -> Iterator[str]:
    # transformers reads these and then leaves them out, so what the model should say is in doubt.
    ignored = {
        "attn_logit_softcapping": config.model_type == "gemma3_text",
        "final_logit_softcapping": whole is not config,
    }
    for option, is_ignored in ignored.items():
        if (cap := getattr(config, option, None)) is None:
            continue
        if is_ignored:
            yield f"it sets {option}, which transformers does not apply to {whole.model_type}"
        if cap <= 0:
            yield f"its {option} is {cap}, which is not positive"
