"""MTP: the prediction layer that GLM-4.5 keeps after its last, in DeepSeek-V3's naming."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeDecoderLayer

from drafter_svc.methods.heads.base import RecurrentDrafter
from drafter_svc.methods.heads.network import HeadNetwork, attention_of, norm
from drafter_svc.methods.heads.target import Target
from drafter_svc.settings import DrafterSettings
from draftwire.backends.base import Batch, Hidden
from draftwire.cache.kv import Visibility
from draftwire.protocol.speculation import FeatureNeeds
from draftwire.weights.loader import Weights


class MtpDrafter(RecurrentDrafter):
    """Uses the first such layer, at every depth."""

    def __init__(self, settings: DrafterSettings, weights: Weights, target: Target) -> None:
        config, prefix = target.model.config, f"model.layers.{target.layers}."
        if config.model_type != "glm4_moe":
            raise ValueError(
                f"--method mtp needs a model of type glm4_moe, not {config.model_type}"
            )
        weights.add(target.checkpoint, target.model.naming, lambda name: name.startswith(prefix))
        if f"{prefix}enorm.weight" not in weights:
            raise ValueError("it has no prediction layer: --method model drafts with all of it")
        with torch.device("meta"):
            self._layer: Any = Glm4MoeDecoderLayer(config, target.layers)
            layer, width = self._layer, target.width
            layer.enorm, layer.hnorm = norm(config), norm(config)
            layer.eh_proj = nn.Linear(2 * width, width, bias=False)
            layer.shared_head = nn.ModuleDict({"norm": norm(config)})
        attention = [attention_of(config, 0, Visibility.CAUSAL)]
        network = HeadNetwork(layer, config, attention, weights, target, prefix=prefix)
        features = FeatureNeeds((target.layers + 1,), target.layers, width)  # after the final norm
        super().__init__(settings, target, network, weights, features)

    def extend(self, batch: Batch) -> Hidden:
        return self.advance(batch)

    def advance(self, batch: Batch) -> Hidden:
        layer = self._layer
        parts = layer.enorm(layer.embed_tokens(batch.tokens)), layer.hnorm(batch.inputs)
        states = layer.eh_proj(torch.cat(parts, -1))[None].float()
        states = layer(states, position_embeddings=self.network.angles(states, batch), batch=batch)
        return Hidden(layer.shared_head.norm(states[0]))

    def project(self, states: Tensor) -> Tensor:
        return self.network.logits(states)
