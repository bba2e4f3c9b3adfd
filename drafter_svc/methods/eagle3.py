"""EAGLE-3: a small head that predicts from the target's hidden states and the next token."""

from typing import Any

import torch
from torch import Tensor

from drafter_svc.methods.heads.attention import Rows
from drafter_svc.methods.heads.base import RecurrentDrafter
from drafter_svc.methods.heads.formats import checked_taps, draft_vocabulary, layer_config
from drafter_svc.methods.heads.layers import Layer, LmHead, Parts, windows
from drafter_svc.methods.heads.tensors import Target, Tensors
from drafter_svc.settings import DrafterSettings
from draftwire.backends.base import open_backend


class Eagle3Drafter(RecurrentDrafter):
    def __init__(
        self, settings: DrafterSettings, config: dict[str, Any], tensors: Tensors, target: Target
    ) -> None:
        parts = Parts(tensors, layer_config(config, target), open_backend(settings.model))
        width, vocab = parts.width, target.vocab_size
        taps = checked_taps(settings.feature_layers or _taps(config, target.layers), target)
        joined = len(taps) * target.width
        self._norms_residual = bool(config.get("norm_before_residual"))
        self._norms_output = bool(config.get("norm_output"))
        self._scale = config.get("logit_scale") or 1.0
        # One norm over all the features, or one for each tap, or none.
        self._feature_norms = (
            [parts.norm("input_norm", joined)] if config.get("norm_before_fc") else []
        )
        if config.get("fc_norm"):
            self._feature_norms = [
                parts.norm(f"fc_norm.{n}", target.width) for n in range(len(taps))
            ]
        self._fc = parts.linear(joined, {"fc": width})
        self._state_norm = parts.norm("layers.0.hidden_norm")
        layers = [
            Layer(parts, f"layers.{index}", inputs=None if index else 2 * width, window=window)
            for index, window in enumerate(windows(parts.config))
        ]
        self._norm = parts.norm("norm")
        size = config.get("draft_vocab_size") or (
            32000 if "speculators_config" in config else vocab
        )
        ids = draft_vocabulary(tensors, size, target)
        self._head = LmHead(parts.linear(width, {"lm_head": size}), ids, vocab)
        has_own = "embed_tokens.weight" in tensors or width != target.width
        table = tensors.take("embed_tokens.weight", vocab, width) if has_own else target.embedding()
        super().__init__(settings, target, parts, layers=layers, taps=taps, embedding=table)

    def extend(self, features: Tensor, rows: Rows) -> Tensor:
        if norms := self._feature_norms:
            pairs = zip(norms, features.chunk(len(norms), -1), strict=True)
            features = torch.cat([norm(part) for norm, part in pairs], -1)
        return self.advance(self._fc(features), rows)

    def advance(self, states: Tensor, rows: Rows) -> Tensor:
        first, *others = self.layers
        normed = self._state_norm(states)
        inputs = torch.cat([first.input_norm(self.embed(rows)), normed], -1)
        states = first(normed if self._norms_residual else states, rows, inputs)
        for layer in others:
            states = layer(states, rows)
        return self._norm(states) if self._norms_output else states

    def project(self, states: Tensor) -> Tensor:
        return self._head(self._scale * (states if self._norms_output else self._norm(states)))


def _taps(config: dict[str, Any], layers: int) -> list[int]:
    flat = config.get("eagle_config") or {}
    if not flat.get("use_aux_hidden_state", True):
        raise ValueError("its use_aux_hidden_state is false, which is not supported")
    name = "eagle_aux_hidden_state_layer_ids"
    taps: list[int] = config.get(name) or flat.get(name) or [2, layers // 2, layers - 3]
    # Flat configurations count in two ways. Those that start at 1 name layers, from 0.
    names_layers = "speculators_config" not in config and taps[0] == 1
    return [tap + names_layers for tap in taps]
