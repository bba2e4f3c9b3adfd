"""On checkpoints that each format's maker wrote: see tests/formats."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftwire.errors import StartupError
from draftwire.models.runner import ModelRunner
from draftwire.settings import ModelSettings
from draftwire.weights.schemes import scheme_of
from tests.formats.files import FILES, dequantised, digest, with_tokenizer
from tests.support.models import edit_config, edit_weights, prefill, stock_logits

DIGESTS = json.loads((FILES / "digests.json").read_text())
PROMPT = [*range(40, 49)]
UP = "model.layers.0.mlp.up_proj"


def load(folder):
    return ModelRunner(ModelSettings(str(folder)))


@pytest.mark.parametrize("name", DIGESTS)
def test_weights_and_logits_are_those_of_the_makers_dequantised_model(name, tmp_path):
    folder = with_tokenizer(name, tmp_path)
    wide = dequantised(folder, tmp_path)
    assert digest({k: e for k, e in wide.items() if k.endswith("_proj.weight")}) == DIGESTS[name]
    runner, expected = load(folder), stock_logits(tmp_path, PROMPT)[-1]
    share = 1e-4 if "fp8" in name else 0.05  # whole numbers meet inputs in 8 bits
    assert (prefill(runner, PROMPT)[0] - expected).norm() < share * expected.norm()
    assert runner.weight_bytes < (folder / "model.safetensors").stat().st_size


def test_gpt_oss_s_experts_are_those_that_transformers_unpacks():
    torch.manual_seed(0)
    blocks, scales = (
        torch.randint(256, (2, 6, 3, 16)).byte(),
        torch.randint(99, 140, (2, 6, 3)).byte(),
    )
    scheme = scheme_of(lambda _: {"quantization_config": {"quant_method": "mxfp4"}})
    assert scheme.owner("mlp.experts.down_proj_blocks") == ("mlp.experts.down_proj", "blocks")
    weights = scheme.read({"blocks": blocks, "scales": scales}).dequantise()
    assert torch.equal(weights.mT, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def test_a_matrix_may_lie_in_several_shards(tmp_path):
    expected = prefill(load(folder := with_tokenizer("awq", tmp_path)), PROMPT)
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"{name.endswith('scales')}.safetensors" for name in tensors}
    for file in {*places.values()}:
        save_file({k: e for k, e in tensors.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert torch.equal(prefill(load(folder), PROMPT), expected)


@pytest.mark.parametrize("name", ["gptq-8", "fp8-tensor", "compressed-w4"])
def test_a_format_is_found_where_older_tools_named_it(name, tmp_path):
    expected = prefill(load(folder := with_tokenizer(name, tmp_path)), PROMPT)
    config = json.loads((folder / "config.json").read_text())
    own = config.pop("quantization_config")
    older = {
        "gptq-8": {"quantize_config.json": {"bits": 8, "group_size": -1}},
        "fp8-tensor": {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}},
        "compressed-w4": {"config.json": config | {"compression_config": own}},
    }
    for file, fields in ({"config.json": config} | older[name]).items():
        (folder / file).write_text(json.dumps(fields))
    assert torch.equal(prefill(load(folder), PROMPT), expected)


def compressed(kind, bits):
    groups = {"all": {"weights": {"num_bits": bits}}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes, and only these run: fp8"),
        ({"bits": 4}, "a method that it does not name"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq with version gemv"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        (
            {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
            "gptq with format marlin",
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt with quant_algo NVFP4"),
        (compressed("nvfp4-pack-quantized", 4), "compressed-tensors with format nvfp4"),
        (compressed("pack-quantized", 2), "compressed-tensors with num_bits 2"),
    ],
)
def test_a_format_that_does_not_run_is_refused_before_its_weights_are_read(
    tmp_path, config, reason
):
    edit_config(quantization_config=config)(folder := with_tokenizer("awq", tmp_path))
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=f"it is quantised by {reason}"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("awq", {f"{UP}.qzeros": None}, f"it lacks the qzeros of {UP}.weight"),
        ("awq", {f"{UP}.scales": torch.ones(2, 3)}, f"{UP}.weight cannot be read: its scales"),
        ("awq", {"model.layers.0.mlp.act.scales": torch.ones(3)}, "act.scales has no place"),
        ("fp8-tensor", {f"{UP}.weight_scale_inv": None}, f"{UP}.weight is stored as F8_E4M3"),
        ("fp8-tensor", {f"{UP}.weight_scale_inv": torch.ones(3, 3)}, "its config does not explain"),
        ("gptq-8", {f"{UP}.bias": torch.ones(128)}, f"{UP}.bias has no place"),
        ("compressed-w4", {f"{UP}.weight_packed": None}, f"it lacks the packed of {UP}.weight"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, name, changes, reason):
    edit_weights(changes)(folder := with_tokenizer(name, tmp_path))
    with pytest.raises(StartupError, match=reason):
        load(folder)
