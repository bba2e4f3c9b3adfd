"""Compiles a pass's Triton kernels for a GPU that is not there, and prints what each uses.

It is a program of its own because a process has either Triton's compiler or its interpreter.
Kernels go through the same call as on a GPU, and so are specialised in the same way.
"""

import json
import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from draftwire.backends.base import Capacity
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.cache.plan import CachePlan, Sizes
from draftwire.models.causal import CausalModel
from draftwire.models.operations import Loader
from draftwire.settings import Dtype
from draftwire.weights.formats import Format
from tests.support.host_gpu import HostGpu
from tests.support.quantised import LAYOUTS, random_quantised

# family, dtype, width, heads, KV heads, head size, MLP width
MODELS = {
    "Llama-3.1-8B": ("llama", torch.bfloat16, 4096, 32, 8, 128, 14336),
    "Llama-3.2-1B": ("llama", torch.bfloat16, 2048, 32, 8, 64, 8192),
    "SmolLM2-135M": ("llama", torch.bfloat16, 576, 9, 3, 64, 1536),
    "Qwen3-8B-fp16": ("qwen3", torch.float16, 4096, 32, 8, 128, 12288),
    "Qwen2-7B-fp32": ("qwen2", torch.float32, 3584, 28, 4, 128, 18944),
    "SmolLM2-1.7B": ("llama", torch.bfloat16, 2048, 32, 32, 64, 8192),
    "Gemma-2-9B": ("gemma2", torch.bfloat16, 3584, 16, 8, 256, 14336),
    "GPT-2": ("gpt2", torch.float32, 768, 12, 12, 64, 3072),
    "Qwen3-30B-A3B": ("qwen3_moe", torch.bfloat16, 2048, 32, 4, 128, 6144),
}

# Each has the heads of its default config, which are a published model's, and few layers.
FAMILIES = {
    "qwen3_5_text": {"num_hidden_layers": 2, "full_attention_interval": 2},
    "gemma4_text": {"num_hidden_layers": 2, "num_key_value_heads": 1},
    "gpt_oss": {"num_hidden_layers": 1},
    "deepseek_v3": {"num_hidden_layers": 1},
}


class Absent(HostGpu):
    device = torch.device("meta")

    def capture(self, work):
        work()
        return work


class ShapesOnly:
    def find(self, stored):
        return stored.name

    def read(self, stored):
        return torch.empty(stored.held_shape, device="meta")

    def read_matrix(self, stored, is_transposed):
        return self.read(stored).mT if is_transposed else self.read(stored)


def compile_family(family, options):
    compile_config(AutoConfig.for_model(family, **options), torch.bfloat16)


def compile_model(family, dtype, width, heads, kv_heads, head_dim, mlp):
    config = AutoConfig.for_model(
        family,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=mlp,
        num_hidden_layers=1,
    )
    compile_config(config, dtype)


def compile_config(config, dtype):
    model, backend = CausalModel(config), CudaBackend(Absent(""))
    model.load(Loader(ShapesOnly(), backend, Dtype.AUTO, Format(dtype)))
    capacity = Capacity(64, 1024, model.row_elements(), model.vocab_size, 1)
    plan = CachePlan.of(model.attention, model.recurrences, model.context)
    sizes = Sizes(64, 64 * bool(plan.window or plan.recurrence), plan.recurrent_layers)
    backend.executor(plan, sizes, dtype, capacity).prepare(model.forward)


def compile_layout(layout, dtype):
    backend, x = CudaBackend(Absent("")), torch.empty(64, 4096, dtype=dtype, device="meta")
    linear = backend.linear(random_quantised(layout, 4096, 4096), None, Format(dtype))
    chosen = torch.empty(64, 2, dtype=torch.int64, device="meta")
    linear(x.repeat(4, 1)), linear.rows(chosen[0])
    if dtype == torch.float32:
        weight = random_quantised(layout, 8, 4096, 4096)
        backend.experts(weight, weight, Format(dtype))(x, chosen, lambda inner: inner)


def resources(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        used = dict(
            re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True))
        )
    spilled = int(used["STACK"]) + int(used["LOCAL"])
    return {"registers": int(used["REG"]), "spilled": spilled, "shared": kernel.metadata.shared}


def main(capability, kind="models"):
    target, Absent.generation = GPUTarget("cuda", capability, 32), capability // 10
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    run, report, compiled = triton.JITFunction.run, {}, set()
    triton.JITFunction.run = lambda *args, **options: compiled.add(
        run(*args, **options | {"warmup": True})
    )
    jobs = {name: partial(compile_model, *model) for name, model in MODELS.items()}
    if kind == "families":
        jobs = {name: partial(compile_family, name, own) for name, own in FAMILIES.items()}
    if kind == "layouts":
        jobs = {name: partial(compile_layout, name, torch.bfloat16) for name in LAYOUTS}
        jobs["fp32"] = partial(compile_layout, "4-offsets", torch.float32)
    for name, job in jobs.items():
        compiled.clear()
        job()
        report[name] = [{"kernel": each.name} | resources(each) for each in compiled]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
