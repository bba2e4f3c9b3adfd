"""From the metadata of each of llama.cpp's architectures to the fields of a config.json."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from draftwire.weights.gguf.header import GgufTensor, Metadata

Json = dict[str, Any]


class Described:
    """A file's metadata, under the name of its architecture, and its tensors."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> None:
        self.architecture, self.tensors = metadata["general.architecture"], tensors
        self.metadata = metadata
        if self.architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise ValueError(f"its architecture is {self.architecture}, and GGUF runs for: {known}")

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def config(self) -> Json:
        heads, tokens = self["attention.head_count"], self.metadata.get("tokenizer.ggml.tokens")
        shared = {
            "model_type": self.architecture,
            "vocab_size": self.rows("token_embd.weight") or tokens,
            "hidden_size": self["embedding_length"],
            "intermediate_size": self["feed_forward_length"],
            "num_hidden_layers": self["block_count"],
            "num_attention_heads": heads,
            "num_key_value_heads": self.get("attention.head_count_kv", heads),
            "head_dim": self.head_dim,
            "max_position_embeddings": self["context_length"],
            "rms_norm_eps": self["attention.layer_norm_rms_epsilon"],
            "rope_parameters": self.rope(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "pad_token_id": None,
        }
        return shared | ARCHITECTURES[self.architecture](self)

    @property
    def head_dim(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return int(self.get("attention.key_length", usual))

    def rows(self, name: str) -> int | None:
        return self.tensors[name].shape[0] if name in self.tensors else None

    def rope(self) -> Json:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 10000.0)}
        if (rotated := self.get("rope.dimension_count", self.head_dim)) != self.head_dim:
            rope["partial_rotary_factor"] = rotated / self.head_dim
        return rope | self._rope_scaling()

    def layer_types(self, period: int) -> list[str]:
        """Its pattern says which layers are windowed, or after how many one is not."""
        pattern = self.get("attention.sliding_window_pattern", period)
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern for layer in range(self["block_count"])]
        return ["sliding_attention" if each else "full_attention" for each in pattern]

    def _rope_scaling(self) -> Json:
        """Llama 3's is stored as a divisor for each frequency, which long RoPE can express."""
        first = self.get("rope.scaling.original_context_length", self["context_length"])
        divisors = self._floats("rope_freqs.weight")
        if short := divisors or self._floats("rope_factors_short.weight"):
            return {
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": divisors or self._floats("rope_factors_long.weight"),
                "original_max_position_embeddings": self["context_length"] if divisors else first,
                "factor": 1.0,
                "attention_factor": self.get("rope.scaling.attn_factor", 1.0),
            }
        factor = self.get("rope.scaling.factor", self.get("rope.scale_linear"))
        kind = self.get("rope.scaling.type", "linear")
        if kind == "none" or factor in (None, 0, 1):
            return {}
        if kind == "linear":
            return {"rope_type": kind, "factor": factor}
        if kind != "yarn":
            raise ValueError(f"its RoPE is scaled by {kind}, which cannot run")
        names = {
            "attention_factor": "attn_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }
        own = {ours: self.get(f"rope.scaling.yarn_{theirs}") for ours, theirs in names.items()}
        yarn = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": first}
        return yarn | {name: value for name, value in own.items() if value is not None}

    def _floats(self, name: str) -> list[float]:
        return torch.as_tensor(self.tensors[name].read()).tolist() if name in self.tensors else []


def _llama(file: Described) -> Json:
    """Mistral and Mixtral are converted to it too."""
    if not file.get("expert_count"):
        return {"mlp_bias": "blk.0.ffn_down.bias" in file.tensors}
    experts = {"num_local_experts": file["expert_count"]}
    return {"model_type": "mixtral", "num_experts_per_tok": file["expert_used_count"], **experts}


def _smollm3(file: Described) -> Json:
    every_fourth = [(layer + 1) % 4 for layer in range(file["block_count"])]
    pattern = file.get("attention.rope_pattern", every_fourth)
    return {"no_rope_layers": [int(bool(each)) for each in pattern]}


def _qwen3_moe(file: Described) -> Json:
    return {
        "model_type": "qwen3_moe",
        "num_experts": file["expert_count"],
        "num_experts_per_tok": file["expert_used_count"],
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _gemma(file: Described, period: int, layers_of_27b: int) -> Json:
    """No file says how its queries are scaled. llama.cpp too goes by the number of layers."""
    by_width = file["embedding_length"] // file["attention.head_count"]
    window = file.get("attention.sliding_window")
    return {
        "query_pre_attn_scalar": by_width
        if file["block_count"] == layers_of_27b
        else file.head_dim,
        "sliding_window": window,
        "layer_types": file.layer_types(period if window else 1),
        "attn_logit_softcapping": file.get("attn_logit_softcapping"),
        "final_logit_softcapping": file.get("final_logit_softcapping"),
    }


def _gemma3(file: Described) -> Json:
    windowed = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": file.rope(), "sliding_attention": windowed}
    return _gemma(file, 6, 62) | {"model_type": "gemma3_text", "rope_parameters": ropes}


def _phi3(file: Described) -> Json:
    first = file.get("rope.scaling.original_context_length", file["context_length"])
    window = file.get("attention.sliding_window") or None
    return {"original_max_position_embeddings": first, "sliding_window": window}


def _head(file: Described) -> Json:
    """Its layer numbers mean what they do in the speculators layout."""
    return {
        "model_type": "llama",
        "speculators_model_type": file.architecture,
        "speculators_config": {},
        "draft_vocab_size": file.rows("output.weight")
        or file.metadata.get("tokenizer.ggml.tokens"),
    }


def _eagle3(file: Described) -> Json:
    same = "target_hidden_size", "norm_before_residual", "norm_before_fc"
    own = {"eagle_aux_hidden_state_layer_ids": file["target_layers"]}
    return _head(file) | own | {name: file.get(name) for name in same}


def _dflash(file: Described) -> Json:
    window = file.get("attention.sliding_window")
    return _head(file) | {
        "aux_hidden_state_layer_ids": file.get("target_layers"),
        "block_size": file["block_size"],
        "mask_token_id": file.metadata.get("tokenizer.ggml.mask_token_id", -1),
        "sample_from_anchor": file.get("sample_from_anchor"),
        "sliding_window": window,
        "layer_types": file.layer_types(1),
    }


ARCHITECTURES: dict[str, Callable[[Described], Json]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda _: {},
    "qwen3": lambda _: {},
    "qwen3moe": _qwen3_moe,
    "gemma2": lambda file: _gemma(file, 2, 46),
    "gemma3": _gemma3,
    "phi3": _phi3,
    "eagle3": _eagle3,
    "dflash": _dflash,
}
