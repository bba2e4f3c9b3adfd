"""An EAGLE-3 head in plain torch, whose tensors have the names of the speculators layout."""

import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama


class Head(nn.Module):
    """For a Llama target. It borrows that one's embedding, and rows of its LM head."""

    def __init__(self, target: Any, aux_layers: Sequence[int], vocabulary: Tensor) -> None:
        super().__init__()
        self.config = config = deepcopy(target.config)
        config.num_hidden_layers, config.tie_word_embeddings = 1, False
        width = config.hidden_size
        self.aux_layers, self.vocabulary, self.target_name = (
            [*aux_layers],
            vocabulary,
            target.name_or_path,
        )
        self.embedding = target.get_input_embeddings().weight.detach()

        def norm() -> nn.Module:
            return nn.RMSNorm(width, config.rms_norm_eps)

        layer: Any = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.layers, self.norm = nn.ModuleList([layer]), norm()
        self.fc_norm = nn.ModuleList(norm() for _ in aux_layers)
        self.fc = nn.Linear(len(aux_layers) * width, width, bias=False)
        self.lm_head = nn.Linear(width, len(vocabulary), bias=False).requires_grad_(False)
        self.lm_head.weight.copy_(target.lm_head.weight.detach()[vocabulary])
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> Iterator[Tensor]:
        """Drafts from every position at once, along the true tokens.

        Yields normed states [batch, rows, width], of which row i at level d predicts token
        i + 2 + d. It attends to the first level up to row i, and to row i of the later ones.
        """
        layer: Any = self.layers[0]
        attention, (batch, rows, _) = layer.self_attn, features.shape
        parts = zip(self.fc_norm, features.float().chunk(len(self.aux_layers), -1), strict=True)
        state = self.fc(torch.cat([norm(part) for norm, part in parts], -1))
        keys, values, mask = [], [], torch.ones(rows, rows, dtype=torch.bool).tril()
        for level in range(depth):
            state = layer.hidden_norm(state)
            embedded = layer.input_layernorm(self.embedding[tokens[:, 1:].roll(-level, 1)])
            joined = torch.cat([embedded, state], -1)
            query, key, value = (
                project(joined).view(batch, rows, -1, attention.head_dim).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            rotate: Any = llama.apply_rotary_pos_emb
            query, key = rotate(query, key, *self.rotary(state, torch.arange(rows)[None] + level))
            keys.append(key)
            values.append(value)
            mixed = nn.functional.scaled_dot_product_attention(
                query, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
            )
            state = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            mask = torch.cat([mask, torch.eye(rows, dtype=torch.bool)], 1)
            yield self.norm(state)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: each.bfloat16() for name, each in self.state_dict().items()}
        tensors["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), self.vocabulary)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        verifier = {"name_or_path": self.target_name, "architectures": self.config.architectures}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": verifier,
            },
            "transformer_layer_config": json.loads(self.config.to_json_string()),
            "draft_vocab_size": len(self.vocabulary),
            "eagle_aux_hidden_state_layer_ids": self.aux_layers,
            "fc_norm": True,
            "norm_before_residual": True,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))
