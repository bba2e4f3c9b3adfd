"""Tiny random models, made on the spot, and what transformers says of them."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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


def byte_tokenizer(*, reverse=False, template=TEMPLATE):
    """One token for each byte, and the special token END."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


class Zoo:
    """Saves models on demand. Those of one shape share their weights, apart from `noise`."""

    def __init__(self, folder):
        self._folder, self._saved = folder, {}
        self.target = self.model()
        self.draft = self.model(noise=0.02)

    def model(self, family="llama", *, noise=0.0, dtype=torch.bfloat16, reverse=False, **changes):
        key = repr((family, noise, dtype, reverse, changes))
        if key not in self._saved:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(family, **SHAPE | changes)
            )
            for weight in model.parameters():
                spread = 0.2 if weight.ndim == 1 else 0  # norms and biases start as constants
                weight.data += spread * torch.randn_like(weight) + noise * torch.randn_like(weight)
            if not model.config.tie_word_embeddings:  # or else answers soon repeat one token
                model.get_input_embeddings().weight.data *= 10
            self._saved[key] = folder = str(self._folder / f"{family}-{len(self._saved)}")
            model.to(dtype).save_pretrained(folder)
            byte_tokenizer(reverse=reverse).save_pretrained(folder)
        return self._saved[key]


@cache
def stock(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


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
