"""Builds a transformers model with no weights, and reads a blueprint off it."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from draftwire.models.blueprint import (
    Attention,
    Blueprint,
    Grouping,
    KvShape,
    Layer,
    Mixture,
    Mlp,
    Norm,
    Parameter,
    Projection,
    Rotary,
)
from draftwire.models.families import activation

EVERY_LAYER = "all"  # the key of a model's rotary table, if it has just one


def skeleton(config: Any, attention: str = "eager") -> Any:
    factory: Any = AutoModelForCausalLM
    with torch.device("meta"):
        # With the checkpoint's dtype, this would switch torch's default for every thread.
        options = {"attn_implementation": attention, "dtype": torch.float32}
        return factory.from_config(deepcopy(config), **options).eval()


def blueprint_of(config: Any) -> Blueprint:
    reader = _Gpt2Reader if config.model_type == "gpt2" else _LlamaReader
    return reader(skeleton(config)).blueprint()


class _Reader:
    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        self.activation = activation(model.config)
        self.names = {module: name for name, module in model.named_modules()}

    def parameter(self, module: Any, kind: str = "weight") -> Parameter:
        return Parameter(f"{self.names[module]}.{kind}", tuple(getattr(module, kind).shape))

    def projection(self, *modules: Any) -> Projection:
        biased = [each for each in modules if getattr(each, "bias", None) is not None]
        return Projection(
            tuple(self.parameter(each) for each in modules),
            tuple(self.parameter(each, "bias") for each in biased),
            transposed=isinstance(modules[0], Conv1D),
        )

    def common(self) -> dict[str, Any]:
        return {
            "embedding": self.projection(self.model.get_input_embeddings()),
            "head": self.projection(self.model.lm_head),
            "tied": self.config.tie_word_embeddings,
            "heads": self.config.num_attention_heads,
            "context": self.config.max_position_embeddings,
            "parameters": self.model.num_parameters(),
        }


class _Gpt2Reader(_Reader):
    def blueprint(self) -> Blueprint:
        body = self.model.transformer
        return Blueprint(
            **self.common(),
            position_embedding=self.projection(body.wpe),
            layers=tuple(map(self.layer, body.h)),
            final_norm=self.norm(body.ln_f),
            kv=KvShape(len(body.h), self.config.n_head, body.h[0].attn.head_dim),
        )

    def layer(self, stock: Any) -> Layer:
        attention, mlp = stock.attn, stock.mlp
        qkv, output = self.projection(attention.c_attn), self.projection(attention.c_proj)
        return Layer(
            self.norm(stock.ln_1),
            Attention(qkv, output, attention.scaling),
            self.norm(stock.ln_2),
            Mlp(self.projection(mlp.c_fc), self.projection(mlp.c_proj), self.activation),
        )

    def norm(self, stock: Any) -> Norm:
        return Norm(self.parameter(stock), stock.eps, self.parameter(stock, "bias"))


class _LlamaReader(_Reader):
    """All the other families, which are Llama with parts added."""

    @property
    def is_gemma(self) -> bool:
        return self.config.model_type in ("gemma2", "gemma3_text")

    def blueprint(self) -> Blueprint:
        body, config = self.model.model, self.config
        layers, head_dim = tuple(map(self.layer, body.layers)), body.layers[0].self_attn.head_dim
        ropes = {layer.attention.rope for layer in layers if layer.attention.rope}
        rotary = partial(_rotary_tables, type(body.rotary_emb)(config), ropes)
        is_partial = any(cos.shape[-1] != head_dim for cos, _ in rotary(1).values())
        if is_partial and config.model_type != "glm4_moe":  # transformers would fail on it
            raise ValueError("its RoPE turns only a part of each head")
        return Blueprint(
            **self.common(),
            embedding_scale=config.hidden_size**0.5 if self.is_gemma else 1.0,
            layers=layers,
            final_norm=self.norm(body.norm),
            logit_cap=(config.final_logit_softcapping or 0.0) if self.is_gemma else 0.0,
            kv=KvShape(len(layers), config.num_key_value_heads, head_dim),
            rotary=rotary,
        )

    def layer(self, stock: Any) -> Layer:
        first, after = self.norm(stock.input_layernorm), self.norm(stock.post_attention_layernorm)
        attention = self.attention(stock.self_attn)
        mlp = self.mixture(stock.mlp) if hasattr(stock.mlp, "experts") else self.mlp(stock.mlp)
        if not self.is_gemma:
            return Layer(first, attention, after, mlp)
        return Layer(
            first,
            attention,
            self.norm(stock.pre_feedforward_layernorm),
            mlp,
            attention_out_norm=after,
            mlp_out_norm=self.norm(stock.post_feedforward_layernorm),
        )

    def attention(self, stock: Any) -> Attention:
        family = self.config.model_type
        # These two have one window for the model, Llama none, and the others one for each layer.
        windowed = self.config if family in ("mistral", "mixtral") else stock
        has_norms = hasattr(stock, "q_norm")
        return Attention(
            self.projection(stock.q_proj, stock.k_proj, stock.v_proj),
            self.projection(stock.o_proj),
            stock.scaling,
            window=getattr(windowed, "sliding_window", None) or 0,
            cap=getattr(stock, "attn_logit_softcapping", None) or 0.0,
            head_norms=(self.norm(stock.q_norm), self.norm(stock.k_norm)) if has_norms else None,
            rope=stock.layer_type if family == "gemma3_text" else EVERY_LAYER,
        )

    def mlp(self, stock: Any) -> Mlp:
        up = self.projection(stock.gate_proj, stock.up_proj)
        return Mlp(up, self.projection(stock.down_proj), self.activation)

    def mixture(self, stock: Any) -> Mixture:
        """transformers stacks the experts when it loads them. Checkpoints hold each on its own."""
        count, width, inner = stock.experts.down_proj.shape

        def expert(index: int) -> Mlp:
            name = f"{self.names[stock.experts]}.{index}"
            gate = Parameter(f"{name}.gate_proj.weight", (inner, width))
            up = Parameter(f"{name}.up_proj.weight", (inner, width))
            down = Parameter(f"{name}.down_proj.weight", (width, inner))
            return Mlp(Projection((gate, up)), Projection((down,)), self.activation)

        grouping, shared, config = None, None, self.config
        if config.model_type == "glm4_moe":
            bias = self.parameter(stock.gate, "e_score_correction_bias")
            grouping = Grouping(
                bias, config.n_group, config.topk_group, config.routed_scaling_factor
            )
            shared = self.mlp(stock.shared_experts)
        return Mixture(
            self.projection(stock.gate),
            tuple(map(expert, range(count))),
            config.num_experts_per_tok,
            renormalise=config.model_type == "mixtral" or config.norm_topk_prob,
            grouping=grouping,
            shared=shared,
        )

    def norm(self, stock: Any) -> Norm:
        return Norm(self.parameter(stock), self.config.rms_norm_eps, offset=float(self.is_gemma))


def _rotary_tables(stock: Any, keys: set[str], positions: int) -> dict[str, Rotary]:
    """The stock cosines and sines. Made once, they fit every batch."""
    tables, like = {}, torch.empty(0, dtype=torch.float32)
    for key in keys:
        layer_type = () if key == EVERY_LAYER else (key,)
        cos, sin = stock(like, torch.arange(positions)[None], *layer_type)
        tables[key] = cos[0].contiguous(), sin[0].contiguous()
    return tables
