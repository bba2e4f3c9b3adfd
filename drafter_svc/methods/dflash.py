"""DFlash: fills in a block of masks in one pass, attending to the target's features."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.glm4_moe.modeling_glm4_moe import apply_rotary_pos_emb

from drafter_svc.methods.heads.base import HeadDrafter
from drafter_svc.methods.heads.formats import Json, layer_config, whole_number
from drafter_svc.methods.heads.network import HeadNetwork, attention_of, decoder_layers, norm
from drafter_svc.methods.heads.target import Target
from drafter_svc.methods.neural import Blocks
from drafter_svc.settings import DrafterSettings
from drafter_svc.tree.sequence import Parent, Sequence
from draftwire.backends.base import Angles, Batch, Forward, Hidden
from draftwire.cache.kv import Attention, Visibility
from draftwire.weights.loader import Weights


class DflashDrafter(HeadDrafter):
    levels_are_free = True
    logit_copies = 1

    def __init__(
        self, settings: DrafterSettings, config: Json, weights: Weights, target: Target
    ) -> None:
        own = layer_config(config, weights, target)
        # Trainers copy this from their target, and then rotate the whole of each head all the same.
        own.partial_rotary_factor = own.rope_parameters["partial_rotary_factor"] = 1.0
        config = config | (config.get("dflash_config") or {})
        config = self.defaults(config) | config
        width, depth = target.width, own.num_hidden_layers
        target.require("hidden size", own.hidden_size, width)
        features = target.needs(
            settings.feature_layers or _aux_layers(config, depth, target.layers)
        )
        self.block = whole_number(config, "block_size", 8)
        self._mask = config.get("mask_token_id", -1)
        # The root's own slot predicts nothing, unless the head was trained otherwise.
        self.unused = 0 if config.get("sample_from_anchor") else 1
        if self._mask not in range(target.vocab_size) or self.block <= self.unused:
            raise ValueError("it needs a mask_token_id in its vocabulary, and a block_size above 1")
        self._embedding_scale = config.get("input_embedding_scale") or 1.0
        self._logit_scale = config.get("output_multiplier") or 1.0
        self._logit_cap = config.get("final_logit_softcapping") or 0.0
        with torch.device("meta"):
            self.head: Any = nn.Module()
            head = self.head
            head.fc = nn.Linear(len(features.layers) * width, width, bias=False)
            head.hidden_norm, head.norm = norm(own), norm(own)
            head.layers = decoder_layers(own, weights)
            self.add_modules(config, weights, target)
        attention = [_attention(config, own, index) for index in range(depth)]
        size = config.get("draft_vocab_size")
        network = HeadNetwork(head, own, attention, weights, target, draft_vocab_size=size)
        network.logit_copies = self.logit_copies
        levels = min(settings.limits.max_depth, self.block - self.unused)
        settings = replace(settings, limits=replace(settings.limits, max_depth=levels))
        super().__init__(settings, target, network, weights, features)

    def defaults(self, config: Json) -> Json:
        """The fields that a relative reads otherwise than DFlash when its config omits them."""
        return {}

    def add_modules(self, config: Json, weights: Weights, target: Target) -> None:
        """Gives `head` those that a relative has beyond DFlash's, on the meta device."""

    def extend(self, batch: Batch) -> Hidden:
        """Every layer makes its keys and values from the same context, and runs no further."""
        context = self.head.hidden_norm(self.head.fc(batch.inputs))
        cos, sin = self.network.angles(context, batch)
        rotate: Any = apply_rotary_pos_emb
        for attention in (layer.self_attn for layer in self.head.layers):
            shape = len(context), -1, attention.head_dim
            keys = attention.k_proj(context).view(shape)
            values = attention.v_proj(context).view(shape)
            keys = attention.k_norm(keys) if attention.use_qk_norm else keys
            no_queries, keys = rotate(keys[:, :0], keys, cos[0], sin[0])
            batch.attend(no_queries, keys, values)
        return Hidden(context)

    def tree_passes(self, width: int) -> dict[Forward, int]:
        return {self._fill_block: 0}

    def project(self, states: Tensor) -> Tensor:
        return self.network.spread(self.own_logits(self.head.norm(states)))

    def own_logits(self, normed: Tensor) -> Tensor:
        """Over the head's own vocabulary."""
        logits: Tensor = self.head.lm_head(normed)
        if self._logit_scale != 1:
            logits *= self._logit_scale
        if self._logit_cap > 0:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        return logits

    def tentative_slots(self, sequence: Sequence) -> int:
        return self.block

    def start_trees(self, sequences: list[Sequence], states: Tensor) -> None:
        """Every slot sees the whole block, so all of it runs however little is used."""
        spans, size = [], self.block
        for sequence in sequences:
            block = [sequence.tokens[-1], *[self._mask] * (size - 1)]
            spans.append(self.table(sequence).extend((), enumerate(block, -1), logit_rows=size))
        self.take_blocks(sequences, self.run(self._fill_block, spans).view(len(spans), size, -1))

    def take_blocks(self, sequences: list[Sequence], blocks: Tensor) -> None:
        """`blocks` is [sequences, slots, width], before the final norm."""
        depths = dict.fromkeys(sequences, self.limits.max_depth)
        self._blocks = Blocks.of(self.used_slots(blocks), depths)

    def used_slots(self, blocks: Tensor) -> Tensor:
        """A row for each sequence and depth."""
        return blocks[:, self.unused : self.unused + self.limits.max_depth].flatten(0, 1)

    def states(self, parents: list[Parent]) -> Tensor | Blocks:
        return self._blocks

    def run_layer(self, layer: Any, states: Tensor, angles: Angles, batch: Batch) -> Tensor:
        out: Tensor = layer(states, position_embeddings=angles, batch=batch)
        return out

    def _fill_block(self, batch: Batch) -> Hidden:
        states = self._embedding_scale * self.head.embed_tokens(batch.tokens[None])
        angles = self.network.angles(states, batch)
        for layer in self.head.layers:
            states = self.run_layer(layer, states, angles, batch)
        return Hidden(states[0])


def _attention(config: Json, own: Any, index: int) -> Attention:
    """Unless the config says otherwise, only a windowed layer is causal within the block."""
    attention = attention_of(own, index, Visibility.BLOCK)
    usual = attention.window and not config.get("sliding_window_non_causal")
    said = (config.get("is_causal"), config.get("causal"), usual)
    is_causal = next(each for each in said if each is not None)
    return replace(attention, visibility=Visibility.ANCHORED) if is_causal else attention


def _aux_layers(config: Json, own_layers: int, layers: int) -> list[int]:
    if given := config.get("aux_hidden_state_layer_ids"):
        return list(given)
    # z-lab's layout names the layers whose outputs it takes, counted from 0.
    spread = [round(1 + n * (layers - 4) / max(1, own_layers - 1)) for n in range(own_layers)]
    named = config.get("target_layer_ids") or (spread if own_layers > 1 else [layers // 2])
    return [layer + 1 for layer in named]
