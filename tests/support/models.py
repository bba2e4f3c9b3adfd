"""Tiny random models, made on the spot, and what transformers says of them."""

import json
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from draftwire.cache.pages import PageTable
from draftwire.cache.plan import Sizes
from draftwire.cache.pool import PagePool
from draftwire.cache.span import pages_for

END = 256
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
# Widths that no vector or tile divides.
SHAPE = {
    "hidden_size": 54,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "vocab_size": 259,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
GEMMA = {"query_pre_attn_scalar": 7, "pad_token_id": None, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 71}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 11,
}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 29}
ROUTED = {
    "moe_intermediate_size": 23,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.7,
}
# Beyond SHAPE. A head that is tied, and random, mostly repeats the last token.
FAMILY_SHAPES = {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": GEMMA
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 11,
        "global_head_dim": 24,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 7,
    },
    "glm4_moe": ROUTED | {"head_dim": 20},
    "deepseek_v3": ROUTED
    | {
        "num_key_value_heads": 6,
        "first_k_dense_replace": 1,
        "q_lora_rank": 21,
        "kv_lora_rank": 18,
        "qk_nope_head_dim": 9,
        "qk_rope_head_dim": 6,
        "head_dim": 6,
        "v_head_dim": 13,
    },
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 11, "max_position_embeddings": 131_072},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE,
    "gpt2": {"n_inner": 83, "tie_word_embeddings": False},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": EXPERTS,
}
# Families whose cache is more than plain keys and values.
SPECIAL_CACHES = ["qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"]
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


def config_of(family, **changes):
    if family == "gemma3":
        text = SHAPE | FAMILY_SHAPES["gemma3_text"] | changes
        options = {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 4}
        return AutoConfig.for_model(family, **options)
    return AutoConfig.for_model(family, **SHAPE | FAMILY_SHAPES.get(family, {}) | changes)


def byte_tokenizer(*, reverse=False, template=TEMPLATE, added=(), special=(), first=(), paired=0):
    """One token for each byte, and the special token END, which only a config makes an end.

    The `first` pieces come before those, and so many `paired` bytes merge with any that follows.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    pairs = (one + other for one in alphabet[:paired] for other in alphabet)
    pieces = {piece: i for i, piece in enumerate(dict.fromkeys([*first, *alphabet, *pairs]))}
    tokenizer = Tokenizer(models.BPE(pieces, [tuple(each) for each in pieces if len(each) == 2]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not paired)
    tokenizer.decoder = decoders.ByteLevel()
    whole = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=None,  # saved, so that a family's tokenizer class does not add its own
        extra_special_tokens=["<end>", *special],
        chat_template=template,
    )
    whole.add_tokens([*added])
    return whole


def variants(window):
    """For each family and option, the arguments of `Zoo.model`. Some windows are `window` long."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    return {
        "llama-tied-biases": {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
        },
        "mistral-window-ends-inside-the-tree": {"family": "mistral", "sliding_window": window},
        "qwen2-one-windowed-layer": {
            "family": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 3,
            "max_window_layers": 1,
        },
        "qwen3-yarn": {"family": "qwen3", "rope_parameters": yarn},
        "gemma2-tied-capped-window-ends-inside-the-tree": {
            "family": "gemma2",
            "tie_word_embeddings": True,
            "sliding_window": window,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 2.0,
        },
        "gemma3-two-ropes-window-shorter-than-a-branch": {
            "family": "gemma3_text",
            "sliding_window": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
        },
        "glm4-biases-head-norms": {
            "family": "glm4_moe",
            "attention_bias": True,
            "use_qk_norm": True,
        },
        "smollm3-one-layer-without-rope": {
            "family": "smollm3",
            "no_rope_layers": [1, 0],
            "pad_token_id": None,
            "tie_word_embeddings": False,
        },
        "granite-unfused-with-multipliers": {
            "family": "granite",
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
        },
        "gpt2-tied-scaled-by-layer": {
            "family": "gpt2",
            "tie_word_embeddings": True,
            "scale_attn_by_inverse_layer_idx": True,
        },
        "qwen3-moe-one-dense-layer": {"family": "qwen3_moe", "mlp_only_layers": [0]},
        "mixtral-window-ends-inside-the-tree": {"family": "mixtral", "sliding_window": window},
        "qwen3.5": {"family": "qwen3_5_text"},
        "qwen3-next-experts": {"family": "qwen3_next"},
        "gemma4-shared-kv-two-head-sizes": {"family": "gemma4_text", "sliding_window": window},
        "gpt-oss-sinks-biased-experts": {"family": "gpt_oss", "sliding_window": window},
        "deepseek-v3-latent": {"family": "deepseek_v3"},
    }


class Zoo:
    """Saves models on demand. Those of one shape share their weights, apart from `noise`."""

    def __init__(self, folder):
        self._folder, self._saved = folder, {}
        self.target = self.model()
        self.draft = self.model(noise=0.02)

    def stranger(self, family="llama", **changes):
        """A model whose tokenizer cuts a tenth of the others' random text elsewhere."""
        return self.model(family, chat=(("paired", 24),), vocab_size=25 * 256 + 1, **changes)

    def model(
        self, family="llama", *, noise=0.0, dtype=torch.bfloat16, reverse=False, chat=(), **changes
    ):
        """`chat` has further arguments of `byte_tokenizer`."""
        key = repr((family, noise, dtype, reverse, chat, changes))
        if key not in self._saved:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config_of(family, **changes))
            for weight in model.parameters():
                spread = 0.2 if weight.ndim == 1 else 0  # norms and biases start as constants
                weight.data += spread * torch.randn_like(weight) + noise * torch.randn_like(weight)
            for name, weight in model.named_parameters():
                if name.endswith("A_log"):  # or else a state forgets all within a token or two
                    weight.data -= 5
            for name, bias in model.named_buffers():
                if name.endswith("correction_bias"):
                    bias.normal_(std=0.2)
            # Or else answers soon repeat one token. Gemma scales its embedding up itself.
            if not model.config.tie_word_embeddings and not family.startswith("gemma"):
                for table in model.modules():
                    if isinstance(table, torch.nn.Embedding):
                        table.weight.data *= 10
            self._saved[key] = folder = str(self._folder / f"{family}-{len(self._saved)}")
            model.to(dtype).save_pretrained(folder)
            byte_tokenizer(reverse=reverse, **dict(chat)).save_pretrained(folder)
        return self._saved[key]


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_weights(changes=None, rename=lambda name: name):
    def edit(folder):
        stored = load_file(folder / "model.safetensors")
        tensors = {rename(name): tensor for name, tensor in stored.items()} | (changes or {})
        kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, folder / "model.safetensors")

    return edit


def scarce_pool(runner, rng, pages, context):
    """Of so many pages, and beside those few more than one sequence of that context needs."""
    least = pages_for(context)
    return runner.cache.pool(Sizes(pages, rng.randint(least, 3 * least), rng.randint(2, 9)))


def pools_of(pool):
    return [each for each in (pool, *(pool.beside or ())) if isinstance(each, PagePool)]


def is_all_returned(pool):
    return all(each.available == each.size and not each.claimed for each in pools_of(pool))


def prefill(runner, tokens, nodes=()):
    """Our logits after the last token, and after each node."""
    table = PageTable(runner.pool)
    table.reserve(len(tokens) + len(nodes))
    logits = runner.forward([table.extend(tokens, nodes, logit_rows=1 + len(nodes))])
    table.release()
    return logits


@cache
def stock(name):
    """All eager: sdpa leaves soft-capping out, and the grouped experts refuse odd widths."""
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@torch.inference_mode()
def stock_logits(name, tokens):
    return stock(name)(torch.tensor([tokens])).logits[0]


@cache
def stock_greedy(name, prompt, max_tokens):
    ids = torch.tensor([prompt])
    output = stock(name).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return tuple(output[0, len(prompt) :].tolist())
