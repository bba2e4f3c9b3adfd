"""EAGLE-3: a small head that predicts from the target's hidden states and the next token."""

from typing import Any

import torch
from torch import Tensor, nn

from drafter_svc.methods.heads.base import RecurrentDrafter
from drafter_svc.methods.heads.formats import Json, layer_config
from drafter_svc.methods.heads.network import HeadNetwork, attention_of, decoder_layers, norm
from drafter_svc.methods.heads.target import Target
from drafter_svc.settings import DrafterSettings
from draftwire.backends.base import Batch, Hidden
from draftwire.cache.kv import Visibility
from draftwire.weights.loader import Weights


class Eagle3Drafter(RecurrentDrafter):
    def __init__(
        self, settings: DrafterSettings, config: Json, weights: Weights, target: Target
    ) -> None:
        own = layer_config(config, weights, target)
        features = target.needs(settings.feature_layers or _aux_layers(config, target.layers))
        self._norms_residual = bool(config.get("norm_before_residual"))
        self._norms_output = bool(config.get("norm_output"))
        self._scale = config.get("logit_scale") or 1.0
        with torch.device("meta"):
            self._head = head = _modules(config, own, weights, len(features.layers), target.width)
        attention = [attention_of(own, n, Visibility.ANCHORED) for n in range(len(head.layers))]
        size = config.get("draft_vocab_size") or (32000 if "speculators_config" in config else None)
        network = HeadNetwork(head, own, attention, weights, target, draft_vocab_size=size)
        super().__init__(settings, target, network, weights, features)

    def extend(self, batch: Batch) -> Hidden:
        head, features = self._head, batch.inputs
        if hasattr(head, "fc_norm"):
            parts = zip(head.fc_norm, features.chunk(len(head.fc_norm), -1), strict=True)
            features = torch.cat([each(part) for each, part in parts], -1)
        elif hasattr(head, "input_norm"):
            features = head.input_norm(features)
        batch.inputs = head.fc(features)
        return self.advance(batch)

    def advance(self, batch: Batch) -> Hidden:
        head, states = self._head, batch.inputs[None].float()
        (first, *others), angles = head.layers, self.network.angles(states, batch)
        shared = {"position_embeddings": angles, "attention_mask": None, "batch": batch}
        embedded = first.input_layernorm(head.embed_tokens(batch.tokens[None]))
        normed = first.hidden_norm(states)
        attended, _ = first.self_attn(torch.cat([embedded, normed], -1), **shared)
        states = (normed.float() if self._norms_residual else states) + attended
        states = states + first.mlp(first.post_attention_layernorm(states))
        for layer in others:
            states = layer(states, **shared)
        return Hidden((head.norm(states) if self._norms_output else states)[0])

    def project(self, states: Tensor) -> Tensor:
        normed = states if self._norms_output else self._head.norm(states)
        return self.network.logits(self._scale * normed)


def _modules(config: Json, own: Any, weights: Weights, aux_layers: int, target_width: int) -> Any:
    head: Any = nn.Module()
    width, joined = own.hidden_size, aux_layers * target_width
    # One norm for each auxiliary layer, or one over them all, or none.
    if config.get("fc_norm"):
        head.fc_norm = nn.ModuleList(norm(own, target_width) for _ in range(aux_layers))
    elif config.get("norm_before_fc"):
        head.input_norm = norm(own, joined)
    head.fc, head.layers = nn.Linear(joined, width, bias=False), decoder_layers(own, weights)
    head.norm, head.layers[0].hidden_norm, first = norm(own), norm(own), head.layers[0].self_attn
    for name in ("q_proj", "k_proj", "v_proj"):  # these take the embedding beside the state
        setattr(first, name, nn.Linear(2 * width, getattr(first, name).out_features, bias=False))
    return head


def _aux_layers(config: Json, layers: int) -> list[int]:
    flat = config.get("eagle_config") or {}
    if not flat.get("use_aux_hidden_state", True):
        raise ValueError("its use_aux_hidden_state is false, which is not supported")
    name = "eagle_aux_hidden_state_layer_ids"
    numbers: list[int] = config.get(name) or flat.get(name) or [2, layers // 2, layers - 3]
    # Flat configurations count in two ways. Those that start at 1 name layers, from 0.
    names_layers = "speculators_config" not in config and numbers[0] == 1
    return [number + names_layers for number in numbers]
