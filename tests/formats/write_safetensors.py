"""Has each format's own maker quantise a tiny model, and dequantise it again.

It needs compressed-tensors, loguru, autoawq, accelerate and auto-gptq, installed with --no-deps.
"""

import json
import shutil
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.formats.files import FILES, digest, random_model

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}


def maker(name):
    """Imports a module without its packages' __init__, which need an old transformers."""
    for index in range(1, name.count(".") + 1):
        package = ".".join(name.split(".")[:index])
        sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(name)


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def awq(weight):
    options = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    gemm = maker("awq.modules.linear.gemm")
    unused = "awq.utils.calib_data", "awq.quantize.scale", "awq.modules.linear"
    with patch.dict(sys.modules, dict.fromkeys(unused, MagicMock())):
        quantise = maker("awq.quantize.quantizer").AwqQuantizer.pseudo_quantize_tensor
    rounded, scales, zeros = quantise(options, weight.half())
    packed = gemm.WQLinear_GEMM.from_linear(
        as_linear(rounded), 4, 32, False, scales.T.contiguous(), zeros.T.contiguous()
    )
    dequantise = maker("awq.utils.packing_utils").dequantize_gemm
    return packed.state_dict(), dequantise(
        packed.qweight, packed.qzeros, packed.scales.float(), 4, 32
    ).T


def gptq(weight, bits, group_size, desc_act, sym):
    """With a bias of zeros, as older releases wrote."""
    solver = maker("auto_gptq.quantization.gptq").GPTQ(linear := as_linear(weight.float()))
    solver.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
    outputs, inputs = weight.shape
    solver.add_batch(torch.randn(256, inputs) * torch.rand(inputs), None)
    with patch("torch.cuda.synchronize"):
        found = solver.fasterquant(group_size=group_size, actorder=desc_act)
    module = maker("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed = module.QuantLinear(bits, group_size, inputs, outputs, bias=True)
    packed.pack(linear.half(), *found)
    stored = {name: each.clone() for name, each in packed.state_dict().items()}
    return stored, packed.float()(torch.eye(inputs)).T


def fp8(weight, weight_block_size):
    config = FineGrainedFP8Config()
    config.weight_block_size = weight_block_size
    owner = SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(owner).convert({".weight": weight})
    wide = Fp8Dequantize(owner)._dequantize_one(*stored.values(), torch.float32)
    return {name[1:]: each for name, each in stored.items()}, wide


def by_matrix(quantise, model, folder, **config):
    """For the makers whose loaders of whole models need a GPU or an old transformers."""
    model.save_pretrained(folder)
    tensors, wide = load_file(folder / "model.safetensors"), {}
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        stored, wide[name] = quantise(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + k: v.contiguous() for k, v in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    return wide


@torch.no_grad()
def compress(model, folder, preset, **changes):
    """Rounds to the nearest with compressed-tensors, as llm-compressor does with no data."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for linear in (each for each in model.modules() if hasattr(each, "weight_scale")):
        down, across = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.view(down, len(linear.weight) // down, across, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zero.view_as(linear.weight_scale))
        if hasattr(linear, "input_scale"):
            linear.input_scale.fill_(1)
        linear.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for name, scale in model.named_parameters():  # or the products would be rounded
        if name.endswith("weight_scale") and scale.is_floating_point():
            scale.data = scale.float()
    compressor.decompress_model(model)
    return {name: e for name, e in model.named_parameters() if name.endswith("_proj.weight")}


def with_options(method, quantise, **options):
    return partial(by_matrix, partial(quantise, **options), quant_method=method, **options)


AWQ = partial(by_matrix, awq, quant_method="awq", bits=4, group_size=32, version="gemm")
WRITERS = {
    "awq": AWQ,
    "awq-experts": AWQ,
    "gptq-4-act-order": with_options("gptq", gptq, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-8": with_options("gptq", gptq, bits=8, group_size=-1, desc_act=False, sym=True),
    "fp8-tensor": with_options("fp8", fp8, weight_block_size=None),
    "fp8-block-experts": with_options("fp8", fp8, weight_block_size=[32, 32]),
    "compressed-fp8-tensor": partial(compress, preset="FP8"),
    "compressed-fp8-channel": partial(compress, preset="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(compress, preset="FP8_BLOCK", block_structure=[32, 64]),
    "compressed-w4": partial(compress, preset="W4A16", group_size=64),
    "compressed-w4-asymmetric": partial(compress, preset="W4A16_ASYM", group_size=32),
    "compressed-w8-asymmetric": partial(compress, preset="W8A16", symmetric=False, group_size=32),
    "compressed-w8a8": partial(compress, preset="W8A8"),
    "compressed-mxfp4": partial(compress, preset="MXFP4A16"),
}


def write_tiny_models():
    digests = {}
    for name, write in WRITERS.items():
        shutil.rmtree(FILES / name, ignore_errors=True)
        family, more = ("qwen3_moe", EXPERTS) if "experts" in name else ("llama", {})
        model = random_model(family, **SHAPE, **more, num_hidden_layers=1, tie_word_embeddings=True)
        dtype = torch.float16 if name.startswith(("awq", "gptq")) else torch.bfloat16
        digests[name] = digest(write(model.to(dtype), FILES / name))
        (FILES / name / "generation_config.json").unlink()
    (FILES / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    write_tiny_models()
