"""Tiny checkpoints that their formats' own makers wrote."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from draftwire.weights.checkpoint import Checkpoint
from draftwire.weights.tensors import stored_parts
from tests.support import drafts
from tests.support.models import byte_tokenizer, config_of

FILES = Path(__file__).with_name("files")
MIXED = str(FILES / "mixed.gguf")  # it has a matrix of each type
TEXT = "The 1234 quick foxes,  naïve as they're,\n\n jump over 🦊 the lazy dog's kennel."
EAGLE3 = {"architectures": ["Eagle3DraftModel"], "eagle_aux_hidden_state_layer_ids": [1, 2, 5]}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
# Each writes, for a target, the head that the GGUF file of its name was converted from.
HEADS = {
    "eagle3": partial(drafts.eagle3, **EAGLE3, norm_before_residual=True, norm_before_fc=True),
    "dflash": partial(
        drafts.dflash, flat=True, layer_types=["sliding_attention", "full_attention"], **WINDOW
    ),
}


def random_model(family, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(family, **changes))
    for weight in model.parameters():
        weight.data += 0.2 * (weight.ndim == 1) * torch.randn_like(weight)
    return model


def digest(matrices):
    """Of their values in fp32, with zeros of one sign."""
    values = [matrices[name].detach().float().flatten() + 0.0 for name in sorted(matrices)]
    return hashlib.sha256(torch.cat(values).numpy().tobytes()).hexdigest()


def with_tokenizer(name, parent):
    """A copy of a safetensors checkpoint that can be loaded."""
    byte_tokenizer().save_pretrained(folder := shutil.copytree(FILES / name, parent / name))
    return folder


def rewrite_gguf(source, path, changes):
    """Gives keys other values and tensors other types, with zeros. None leaves either out."""
    import gguf  # gpu-check may run without it

    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "")
    fields = {k: e.contents() for k, e in reader.fields.items() if not k.startswith("GGUF.")}
    writer.kv_data[0].clear()
    for key, value in (fields | changes).items():
        if value is not None and not key.endswith(".weight"):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for each in reader.tensors:
        if (kind := changes.get(each.name, each.tensor_type)) is not None:
            shape = gguf.quant_shape_to_byte_shape(each.shape[::-1].tolist(), kind)
            data = np.zeros(shape, np.uint8) if each.name in changes else each.data
            writer.add_tensor(each.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def dequantised(name, folder):
    """Saves a checkpoint of the same weights in fp32, which transformers can load."""
    checkpoint = Checkpoint(str(name))
    parts = stored_parts(checkpoint, print, bool, pickles=False)
    read = {part.name: part.read() for part in parts if not part.name.endswith(".bias")}
    wide = {
        k: e.float() if isinstance(e, torch.Tensor) else e.dequantise() for k, e in read.items()
    }
    checkpoint.config.__dict__.pop("quantization_config", None)
    checkpoint.config.save_pretrained(folder)
    save_file({k: e.contiguous() for k, e in wide.items()}, folder / "model.safetensors")
    return wide
