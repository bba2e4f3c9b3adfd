"""DFlash: fills in a block of masks in one pass, attending to the target's features."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from drafter_svc.methods.heads.attention import Rows
from drafter_svc.methods.heads.base import HeadDrafter
from drafter_svc.methods.heads.formats import checked_taps, draft_vocabulary, layer_config
from drafter_svc.methods.heads.layers import Layer, LmHead, Parts, windows
from drafter_svc.methods.heads.tensors import Target, Tensors
from drafter_svc.methods.neural import rows_by_depth
from drafter_svc.settings import DrafterSettings
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.backends.base import open_backend


class DflashDrafter(HeadDrafter):
    levels_are_free = True

    def __init__(
        self, settings: DrafterSettings, config: dict[str, Any], tensors: Tensors, target: Target
    ) -> None:
        parts = Parts(tensors, layer_config(config, target), open_backend(settings.model))
        config = config | (config.get("dflash_config") or {})
        width, vocab = parts.width, target.vocab_size
        target.require("hidden size", width, target.width)
        own = _taps(config, parts.config.num_hidden_layers, target.layers)
        taps = checked_taps(settings.feature_layers or own, target)
        self._block: int = config.get("block_size", 8)
        self._mask = config.get("mask_token_id", -1)
        # The root's own slot predicts nothing, unless the head was trained otherwise.
        self._unused = 0 if config.get("sample_from_anchor") else 1
        if self._mask not in range(vocab) or self._block <= self._unused:
            raise ValueError("it needs a mask_token_id in its vocabulary, and a block_size above 1")
        self._fc = parts.linear(len(taps) * width, {"fc": width})
        self._context_norm, self._norm = parts.norm("hidden_norm"), parts.norm("norm")
        looks_back = not config.get("sliding_window_non_causal")
        layer = partial(Layer, parts, norms_heads=True)  # Qwen3's, whatever the config says
        layers = [
            layer(f"layers.{index}", window=window, causal=bool(window) and looks_back)
            for index, window in enumerate(windows(parts.config))
        ]

        size = config.get("draft_vocab_size") or vocab
        ids = draft_vocabulary(tensors, size, target)
        if "lm_head.weight" in tensors:
            weight = tensors.take("lm_head.weight", size, width)
        else:
            weight = target.lm_head() if ids is None else target.lm_head()[ids]
        self._head = LmHead(parts.device.linear(weight, None), ids, vocab)
        has_own = "embed_tokens.weight" in tensors
        table = tensors.take("embed_tokens.weight", vocab, width) if has_own else target.embedding()
        depth = min(settings.limits.max_depth, self._block - self._unused)
        settings = replace(settings, limits=replace(settings.limits, max_depth=depth))
        super().__init__(settings, target, parts, layers=layers, taps=taps, embedding=table)

    def extend(self, features: Tensor, rows: Rows) -> Tensor:
        context = self._context_norm(self._fc(features))
        for layer in self.layers:
            layer.store(context, rows)
        return context

    def tentative_slots(self, sequence: Sequence) -> int:
        return self._block

    def start_trees(self, states: dict[Sequence, Tensor]) -> None:
        """Every slot sees the whole block, so all of it runs however little is used."""
        spans = []
        for sequence in states:
            block = [sequence.tokens[-1], *[self._mask] * (self._block - 1)]
            spans.append(self.table(sequence).extend((), enumerate(block, -1), logit_rows=0))
        hidden = self.embed(rows := self.rows(spans))
        for layer in self.layers:
            hidden = layer(hidden, rows)
        depth = self.limits.max_depth
        used = hidden.view(len(spans), self._block, -1)[:, self._unused : self._unused + depth]
        blocks = self._head(self._norm(used.flatten(0, 1))).view(len(spans), depth, -1)
        self._blocks = dict(zip(states, blocks, strict=True))

    def logits(self, parents: list[Parent]) -> Tensor:
        return rows_by_depth(self._blocks, parents)


def _taps(config: dict[str, Any], own_layers: int, layers: int) -> list[int]:
    if given := config.get("aux_hidden_state_layer_ids"):
        return list(given)
    # z-lab's layout names the layers whose outputs it takes, counted from 0.
    spread = [round(1 + n * (layers - 4) / max(1, own_layers - 1)) for n in range(own_layers)]
    named = config.get("target_layer_ids") or (spread if own_layers > 1 else [layers // 2])
    return [layer + 1 for layer in named]
