"""MTP: the prediction layer that GLM-4.5, DeepSeek-V3 and Qwen3.5 keep in their own checkpoints."""

from copy import deepcopy
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drafter_svc.methods.heads.base import RecurrentDrafter
from drafter_svc.methods.heads.network import HeadNetwork
from drafter_svc.methods.heads.prediction import (
    QWEN_MARK,
    QWEN_PREFIX,
    prediction_weights,
)
from drafter_svc.methods.heads.target import Target
from drafter_svc.settings import DrafterSettings
from draftwire.backends.base import Batch, Hidden
from draftwire.models.skeleton import WITH_DELTA_NETS, skeleton
from draftwire.protocol.speculation import FeatureNeeds
from draftwire.weights.naming import TransformersNaming
from draftwire.weights.repository import Progress

# For each type of text model, what the names of its classes in transformers start with.
FAMILIES = {
    "glm4_moe": "Glm4Moe",
    "deepseek_v3": "DeepseekV3",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "qwen3_next": "Qwen3Next",
}


class Layout(NamedTuple):
    """The names of a prediction layer's modules, below its prefix."""

    embedding_norm: str
    state_norm: str
    projection: str
    block: str  # a decoder layer of the target's own kind
    norm: str


DEEPSEEK = Layout("enorm", "hnorm", "eh_proj", "", "shared_head.norm")
QWEN = Layout("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")


class MtpDrafter(RecurrentDrafter):
    """Uses the first such layer, at every depth."""

    def __init__(self, settings: DrafterSettings, target: Target, progress: Progress) -> None:
        config = target.model.config
        if config.model_type not in FAMILIES:
            raise ValueError(
                f"it has no prediction layer for --method mtp: its type is {config.model_type},"
                f" not one of {', '.join(FAMILIES)}"
            )
        layout = QWEN if config.model_type in WITH_DELTA_NETS else DEEPSEEK
        prefix = QWEN_PREFIX if layout is QWEN else f"model.layers.{target.layers}."
        mark = QWEN_MARK if layout is QWEN else f"{prefix}eh_proj.weight"

        def is_wanted(name: str) -> bool:
            is_later = name.startswith(f"{prefix}layers.") and name.split(".")[2] != "0"
            return name.startswith(prefix) and not is_later

        # A multimodal model's naming would stack the experts only inside its text model.
        whole = skeleton(config)
        naming, source = TransformersNaming(whole), target.checkpoint
        weights = prediction_weights(settings.model, source, naming, is_wanted, mark, progress)
        if weights is None:
            raise ValueError(
                "it has no prediction layer: --method model drafts with all of it. It lacks the"
                f" tensor {mark}, which quantisers and fine-tuners often drop, so for MTP give a"
                " copy that has it as --draft-model"
            )
        with torch.device("meta"):
            root = _modules(config, layout)
        rotary, attention = type(whole.model.rotary_emb), target.model.attention[-1:]
        network = HeadNetwork(
            root, config, attention, weights, target, prefix=prefix, rotary=rotary
        )
        self._parts = [root.get_submodule(name) for name in layout]
        features = FeatureNeeds((target.layers + 1,), target.layers, target.width)  # once normed
        super().__init__(settings, target, network, weights, features)

    def extend(self, batch: Batch) -> Hidden:
        return self.advance(batch)

    def advance(self, batch: Batch) -> Hidden:
        embedding_norm, state_norm, projection, block, norm = self._parts
        embedded = embedding_norm(self.network.root.embed_tokens(batch.tokens))
        states = projection(torch.cat([embedded, state_norm(batch.inputs)], -1))[None].float()
        states = block(states, position_embeddings=self.network.angles(states, batch), batch=batch)
        return Hidden(norm(states[0]))

    def project(self, states: Tensor) -> Tensor:
        return self.network.logits(states)


def _modules(config: Any, layout: Layout) -> nn.Module:
    family, width = config.model_type.removesuffix("_text"), config.hidden_size
    code = import_module(f"transformers.models.{family}.modeling_{family}")
    layer, norm = (
        getattr(code, FAMILIES[config.model_type] + e) for e in ("DecoderLayer", "RMSNorm")
    )
    root: nn.Module
    if layout is QWEN:
        root, config = nn.Module(), deepcopy(config)
        config.layer_types = ["full_attention"] * len(config.layer_types)
        root.layers = nn.ModuleList([layer(config, 0)])
    else:
        root = layer(config, config.num_hidden_layers)
        root.shared_head = nn.Module()
    root.set_submodule(layout.projection, nn.Linear(2 * width, width, bias=False))
    for name in (layout.embedding_norm, layout.state_norm, layout.norm):
        root.set_submodule(name, norm(width, config.rms_norm_eps))
    return root
