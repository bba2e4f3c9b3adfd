"""Random checkpoints for each drafting method, laid out as their makers publish them."""

import json
import shutil
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import torch
from safetensors.torch import load_file, save_file

from drafter_svc.methods.loading import load_drafter
from drafter_svc.settings import NGRAM, DrafterSettings, Method
from draftwire.settings import ModelSettings
from tests.support.lockstep import FULL_TREES
from tests.support.models import END, SHAPE, edit_config, stock

WIDTH, VOCAB, MASK = SHAPE["hidden_size"], SHAPE["vocab_size"], 258
RANK, GROUP = 11, 6  # of a selector or a Markov head, and of a convolution's channels
LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 61,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
ONE_LAYER = TWO_HEADS | {"num_hidden_layers": 1}
DRAFT_IDS = torch.tensor([token for token in range(VOCAB) if token % 3])


def new_folder(beside):
    return Path(mkdtemp(dir=Path(beside).parent))


def save(beside, config, shapes, *, reduced, rename=str, pickled=False):
    """A random tensor of each shape. With `reduced`, the draft vocabulary is DRAFT_IDS."""
    torch.manual_seed(1)
    tensors = {
        name: 0.2 * torch.randn(shape) + name.endswith("weight") * (len(shape) == 1)
        for name, shape in shapes.items()
    }
    if reduced:
        tensors["d2t"] = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
        tensors["t2d"] = torch.isin(torch.arange(VOCAB), DRAFT_IDS)
    tensors, folder = {rename(name): each for name, each in tensors.items()}, new_folder(beside)
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def layer_shapes(index, config, inputs=None):
    size, inner = config["head_dim"], config["intermediate_size"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    inputs = inputs or WIDTH
    products = {
        "q": (queries, inputs),
        "k": (keys, inputs),
        "v": (keys, inputs),
        "o": (WIDTH, queries),
    }
    shapes = {f"self_attn.{name}_proj.weight": shape for name, shape in products.items()}
    if config.get("attention_bias"):
        shapes |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in products.items()}
    if config["model_type"] == "qwen3":
        shapes |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes |= {f"mlp.{name}_proj.weight": (inner, WIDTH) for name in ("gate", "up")}
    shapes |= {"mlp.down_proj.weight": (WIDTH, inner), "input_layernorm.weight": (WIDTH,)}
    shapes["post_attention_layernorm.weight"] = (WIDTH,)
    return {f"layers.{index}.{name}": shape for name, shape in shapes.items()}


def speculators_config(kind, target, layers, size):
    verifier = {"name_or_path": target, "architectures": stock(target).config.architectures}
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": verifier,
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": size,
    }


def eagle3(target, *, flat=False, reduced=True, own_embedding=False, layers=None, **options):
    """`flat` is the layout of SafeAILab. The same arguments give the same numbers in either."""
    layers = LAYERS | {"model_type": "llama"} | (layers or {})
    aux_layers = len(options.get("eagle_aux_hidden_state_layer_ids", "123"))
    size = len(DRAFT_IDS) if reduced else VOCAB
    shapes = {"fc.weight": (WIDTH, aux_layers * WIDTH), "lm_head.weight": (size, WIDTH)}
    shapes |= {"norm.weight": (WIDTH,), "layers.0.hidden_norm.weight": (WIDTH,)}
    for index in range(layers["num_hidden_layers"]):
        shapes |= layer_shapes(index, layers, WIDTH if index else 2 * WIDTH)
    if options.get("norm_before_fc"):
        shapes["input_norm.weight"] = (aux_layers * WIDTH,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{aux_layer}.weight": (WIDTH,) for aux_layer in range(aux_layers)}
    if own_embedding:
        shapes["embed_tokens.weight"] = (VOCAB, WIDTH)
    if flat:
        config = layers | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": size}
        rename = lambda name: name.replace("layers.0.", "midlayer.")  # noqa: E731 - a value
        return save(target, config | options, shapes, reduced=reduced, rename=rename, pickled=True)
    config = speculators_config("eagle3", target, layers, size)
    return save(target, config | options, shapes, reduced=reduced)


def dflash(
    target, *, flat=False, reduced=False, aux_layers=(1, 2), layers=None, more=None, **options
):
    """`flat` is the layout of z-lab. The same arguments give the same numbers in either."""
    layers = LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2} | (layers or {})
    shapes = {"fc.weight": (WIDTH, len(aux_layers) * WIDTH)}
    shapes |= {"norm.weight": (WIDTH,), "hidden_norm.weight": (WIDTH,)}
    for index in range(layers["num_hidden_layers"]):
        shapes |= layer_shapes(index, layers)
    if reduced:
        shapes["lm_head.weight"] = (len(DRAFT_IDS), WIDTH)
    if flat:
        config = layers | {"architectures": ["DFlashDraftModel"], "block_size": 5}
        config["num_target_layers"] = stock(target).config.num_hidden_layers
        config["dflash_config"] = {
            "mask_token_id": MASK,
            "target_layer_ids": [t - 1 for t in aux_layers],
        }
    else:
        size = len(DRAFT_IDS) if reduced else layers["vocab_size"]
        config = speculators_config(
            options.get("speculators_model_type", "dflash"), target, layers, size
        )
        config |= {
            "block_size": 5,
            "mask_token_id": MASK,
            "aux_hidden_state_layer_ids": [*aux_layers],
        }
    return save(target, config | options, shapes | (more or {}), reduced=reduced)


def dflash2(target, *, flat=False, taps=2, top_k=16, layers=None, **options):
    """`flat` is the layout of z-lab."""
    layers = LAYERS | {"num_hidden_layers": 2} | (layers or {})
    own = {"conv_kernel_size": taps, "conv_group_size": GROUP}
    own |= {"selector_rank": RANK, "selector_top_k": top_k}
    more = {"candidate_selector.hidden_projection.weight": (RANK, WIDTH)}
    for name in ("predecessor", "successor"):
        more[f"candidate_selector.{name}_codebook"] = layers["vocab_size"], RANK
    for index, half in product(range(layers["num_hidden_layers"]), ("attention", "mlp")):
        name = f"layers.{index}.{half}_conv"
        more[f"{name}.base_kernel"] = 2, taps, WIDTH
        more[f"{name}.kernel_projection.weight"] = 2 * taps * WIDTH // GROUP, WIDTH
    if flat:
        own |= {"mask_token_id": MASK, "target_layer_ids": [0, 1]}
        own = {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": own}
    else:
        own["speculators_model_type"] = "dflash2"
    return dflash(target, flat=flat, layers=layers, more=more, **own | options)


def dspark(target, *, flat=False, kind="vanilla", rank=RANK, reduced=False, layers=None, **options):
    """`flat` is the layout of DeepSpec."""
    vocab = (LAYERS | (layers or {}))["vocab_size"]
    own = {"markov_rank": rank, "markov_head_type": kind, "confidence_head_with_markov": rank > 0}
    markov = {"markov_w1.weight": (vocab, rank)}
    markov["markov_w2.weight"] = len(DRAFT_IDS) if reduced else vocab, rank
    if kind == "gated":
        markov |= {"gate_proj.weight": (rank, WIDTH + rank), "gate_proj.bias": (rank,)}
    if kind == "rnn":
        markov |= {
            "joint_proj.weight": (3 * rank, WIDTH + 2 * rank),
            "joint_proj.bias": (3 * rank,),
        }
    more = {f"markov_head.{name}": shape for name, shape in markov.items() if rank}
    more |= {"confidence_head.proj.weight": (1, WIDTH + rank), "confidence_head.proj.bias": (1,)}
    if flat:
        own |= {"architectures": ["Qwen3DSparkModel"], "dflash_config": None}
        own |= {"mask_token_id": MASK, "target_layer_ids": [0, 1]}
    else:
        own["speculators_model_type"] = "dspark"
    return dflash(target, flat=flat, reduced=reduced, layers=layers, more=more, **own | options)


def pard(model):
    folder = shutil.copytree(model, new_folder(model), dirs_exist_ok=True)
    edit_config(spd_type="pard", pard_token=MASK)(folder)
    return str(folder)


QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "block": "layers.0",
    "norm": "norm",
}


class PredictionLayer(torch.nn.Module):
    def __init__(self, model):
        """`model` is transformers' own."""
        super().__init__()
        config, width = model.config, model.config.hidden_size
        self._is_qwen = config.model_type.startswith("qwen")
        index = (
            config.layer_types.index("full_attention") if self._is_qwen else len(model.model.layers)
        )
        self.block = type(model.model.layers[0])(config, index)
        self.enorm, self.hnorm, self.norm = (type(model.model.norm)(width, 1e-5) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        for name, weight in [*self.named_parameters(), *self.named_buffers()]:
            is_scale = name.endswith("norm.weight") and not self._is_qwen  # Qwen's norms add the 1
            weight.data = 0.2 * torch.randn_like(weight) + is_scale

    def tensors(self, model):
        """Under their published names, with each expert apart."""
        own, prefix = {}, f"model.layers.{stock(model).config.num_hidden_layers}."
        for name, each in self.state_dict().items():
            part, _, rest = name.partition(".")
            if self._is_qwen:
                name = f"mtp.{QWEN_NAMES[part]}.{rest}"
            else:
                name = prefix + {"block": rest, "norm": f"shared_head.{name}"}.get(part, name)
            stem, _, last = name.rpartition(".")
            if each.ndim < 3:
                own[name] = each
                continue
            halves = last.split("_")[:-1]
            for half, stack in zip(halves, each.chunk(len(halves), 1), strict=True):
                own |= {f"{stem}.{n}.{half}_proj.weight": e for n, e in enumerate(stack)}
        if stock(model).config.model_type == "deepseek_v3":  # it has copies of both tables
            own[f"{prefix}embed_tokens.weight"] = stock(model).model.embed_tokens.weight
            own[f"{prefix}shared_head.head.weight"] = stock(model).lm_head.weight
        return {name: each.detach().clone() for name, each in own.items()}

    def add_to(self, model):
        """A copy of a checkpoint, with this layer in a shard of its own."""
        folder = shutil.copytree(model, new_folder(model), dirs_exist_ok=True)
        save_file(own := self.tensors(model), folder / "model-2.safetensors", {"format": "pt"})
        rest = load_file((folder / "model.safetensors").rename(folder / "model-1.safetensors"))
        places = dict.fromkeys(rest, "model-1.safetensors") | dict.fromkeys(
            own, "model-2.safetensors"
        )
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        if stock(model).config.model_type.startswith("qwen3_5"):  # Qwen3-Next's does not say so
            edit_config(mtp_num_hidden_layers=1)(folder)
        return str(folder)


@cache
def with_mtp(model):
    whole = stock(model)
    torch.manual_seed(1)
    return PredictionLayer(whole).add_to(model)


def family(zoo, kind="glm4_moe", **options):
    """One target, and the arguments of `settings_for` for each way to draft for it.

    `kind` is any family with MTP. Heads are small, since a GPU's stand-in is slow.
    """
    return _family(zoo, kind, **options)


@cache
def _family(zoo, kind, **options):
    base, near = (zoo.model(kind, eos_token_id=END, noise=e, **options) for e in (0.0, 0.02))
    target = with_mtp(base)
    head = eagle3(target, reduced=False, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    return target, {
        "model": {"draft": near, "method": Method.MODEL},
        "model-with-lookup": {"draft": near, "method": Method.MODEL, "with_lookup": True},
        "self": {"draft": target, "method": Method.SELF},
        "translated": {"draft": zoo.stranger()},
        "translated-with-lookup": {"draft": zoo.stranger(), "with_lookup": True},
        "suffix": {"method": Method.SUFFIX},
        "ngram": {"method": Method.NGRAM, "lookup": NGRAM},
        "eagle3": {"draft": head},
        "eagle3-with-lookup": {"draft": head, "with_lookup": True},
        "mtp": {"draft": target},
        "pard": {"draft": pard(near)},
        "dflash": {"draft": dflash(target, block_size=4, layers=TWO_HEADS)},
        "dflash2": {"draft": dflash2(target, block_size=4, layers=ONE_LAYER)},
        "dspark": {"draft": dspark(target, kind="rnn", block_size=3, layers=ONE_LAYER)},
    }


ALONE = ["model", "suffix", "ngram", "eagle3", "mtp", "pard", "dflash", "dflash2", "dspark"]
ALONE += ["self", "translated"]
METHODS = [*ALONE, "model-with-lookup", "translated-with-lookup", "eagle3-with-lookup"]


def settings_for(target, draft="", limits=FULL_TREES, *, with_lookup=None, model=None, **options):
    return DrafterSettings(
        ModelSettings(draft, **model or {}),
        target=ModelSettings(target),
        limits=limits,
        with_lookup=not draft if with_lookup is None else with_lookup,
        **options,
    )


def drafter_for(*arguments, **options):
    return load_drafter(settings_for(*arguments, **options))
