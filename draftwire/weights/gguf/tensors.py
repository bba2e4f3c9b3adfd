"""Undoes what llama.cpp's converter does to a model's tensors, and to their names."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from draftwire.weights.gguf.architectures import Described
from draftwire.weights.gguf.blocks import FLOATS, PLAIN
from draftwire.weights.gguf.header import GgufTensor
from draftwire.weights.naming import Part
from draftwire.weights.quantised import Matrix, concatenate, layout_of

NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "k", "v", "qkv")},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{each}_exps": "mlp.experts.gate_up_proj" for each in ("gate", "up")},
    "ffn_down_exps": "mlp.experts.down_proj",
}
GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
OWN_NAMES = {
    **dict.fromkeys(("gemma2", "gemma3"), GEMMA),
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "eagle3": {"attn_norm_2": "hidden_norm", "enc.output_norm": "input_norm"},
    "dflash": {"enc.output_norm": "hidden_norm"},
}
INTERLEAVED = (
    "llama",
    "smollm3",
    "eagle3",
)  # RoPE's pairs lie side by side in their queries and keys


def parts_of(file: Described) -> Iterator[Part]:
    sources: dict[str, list[GgufTensor]] = {}
    for stored in sorted(file.tensors):  # which puts the experts' gates first
        if not stored.startswith("rope_"):  # those are in the config
            sources.setdefault(_name(file.architecture, stored), []).append(file.tensors[stored])
    for name, tensors in sources.items():
        kind = tensors[0].kind
        # Vectors are always widened, so their type says nothing.
        dtype = FLOATS.get(kind) if len(tensors[0].shape) > 1 else None
        size = 0 if kind in PLAIN else sum(each.size for each in tensors)
        for own, outputs in _separate(file, name).items():
            read = partial(_read, own, tensors, partial(_undo, file, own, outputs))
            share = len(range(tensors[0].shape[0])[outputs]) / tensors[0].shape[0]
            yield Part(own, read, dtype, int(size * share))


def _name(architecture: str, stored: str) -> str:
    """One that we do not know stays as it is, and so has no place in the model."""
    stem, _, ending = stored.rpartition(".")
    names = NAMES | OWN_NAMES.get(architecture, {})
    if stem in names:
        return f"{names[stem]}.{ending}"
    if not (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) or found[2] not in names:
        return stored
    name = f"model.layers.{found[1]}.{names[found[2]]}"
    return name if ".experts." in name and ending == "weight" else f"{name}.{ending}"


def _separate(file: Described, name: str) -> dict[str, slice]:
    """The converter may join the queries, keys and values of a model that has them apart."""
    if ".qkv_proj." not in name or file.architecture == "phi3":
        return {name: slice(None)}
    queries, keys = (file[f"attention.head_count{e}"] * file.head_dim for e in ("", "_kv"))
    slices = slice(queries), slice(queries, queries + keys), slice(queries + keys, None)
    return {name.replace("qkv", each): own for each, own in zip("qkv", slices, strict=True)}


def _undo(file: Described, name: str, outputs: slice, values: Tensor) -> Tensor:
    if file.architecture in INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
        pairs = torch.unflatten(values[outputs], 0, (-1, file.head_dim // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)
    if file.architecture.startswith("gemma") and name.endswith("norm.weight"):
        return values - 1
    if name == "d2t":  # the converter turns each difference into the target's id itself
        return values - torch.arange(len(values))
    return values[outputs]


def _read(name: str, tensors: list[GgufTensor], undo: Callable[[Tensor], Tensor]) -> Matrix:
    first, *others = matrices = [each.read() for each in tensors]
    if any(layout_of(each) != layout_of(first) for each in others):
        raise ValueError(f"the parts of {name} differ: {' and '.join(e.kind for e in tensors)}")
    matrix = concatenate(matrices)
    return undo(matrix) if isinstance(matrix, Tensor) else matrix.by_outputs(undo)
