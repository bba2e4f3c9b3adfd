"""The choice of a device, and how two services share one."""

from functools import cache
from itertools import permutations

import pytest
import torch

from draftwire.backends import selection
from draftwire.backends.base import Capacity
from draftwire.backends.cuda import gpu as hardware
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.backends.selection import open_backend
from draftwire.errors import StartupError
from draftwire.models.causal import CausalModel
from draftwire.models.memory import plan_memory
from draftwire.models.runner import ModelRunner
from draftwire.settings import Dtype, ModelSettings
from tests.support.host_gpu import HostGpu
from tests.support.llamas import LLAMA_1B, LLAMA_8B, llama_config

Gpu = HostGpu.__base__  # the real one, even after the stand-in is installed
UNUSABLE = {
    "needs a CUDA build of torch": {"build": None},
    "finds 0 GPUs": {"count": 0},
    "is sm_75": {"capability": (7, 5)},
    "driver on your system is too old": {"capability": None},
}


def pretend(monkeypatch, *, build="13.0", count=1, capability=(9, 0)):
    def capability_of(_):
        if not capability:
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
        return capability

    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability_of)


def test_auto_takes_a_gpu_that_is_new_enough(monkeypatch):
    pretend(monkeypatch)
    monkeypatch.setattr(hardware, "Gpu", HostGpu)
    assert isinstance(open_backend(ModelSettings("", device="auto")), CudaBackend)


@pytest.mark.parametrize("has_driver", [True, False])
@pytest.mark.parametrize("cause", UNUSABLE)
def test_auto_says_why_it_passes_over_a_gpu(monkeypatch, caplog, tmp_path, cause, has_driver):
    pretend(monkeypatch, **UNUSABLE[cause])
    monkeypatch.setattr(selection, "DRIVER_FILES", [tmp_path if has_driver else tmp_path / "none"])
    assert not isinstance(open_backend(ModelSettings("", device="auto")), CudaBackend)
    assert (cause in caplog.text) == has_driver


@pytest.mark.parametrize("cause", [*UNUSABLE, "cuda:1 does not exist"])
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(monkeypatch, cause):
    pretend(monkeypatch, **UNUSABLE.get(cause, {}))
    with pytest.raises(StartupError, match=cause):
        Gpu("cuda:0" if cause in UNUSABLE else "cuda:1")


@cache
def capacity(sizes):
    model = CausalModel(llama_config(sizes, context=131_072))
    return Capacity(64, 1024, model.row_elements(), model.vocab_size, model.logit_copies)


@pytest.mark.parametrize("gigabytes", [24, 40, 80])
@pytest.mark.parametrize("order", sorted({*map("".join, permutations("TTDD"))}))
def test_an_8b_target_and_a_1b_draft_share_a_gpu_by_default(gigabytes, order):
    """In `order`, a role's first letter loads its weights, and its second allocates the rest."""
    gpu = HostGpu("")
    gpu.total_memory = gigabytes * 2**30
    device, loaded = CudaBackend(gpu), set()
    free = gpu.total_memory - 10**9  # two CUDA contexts
    models = {"T": (16.06e9, 2**21, LLAMA_8B), "D": (2.47e9, 2**19, LLAMA_1B)}
    for role in order:
        weight_bytes, page_bytes, shape = models[role]
        if role not in loaded:
            loaded.add(role)
            free -= weight_bytes
            continue
        working = device.working_bytes(capacity(shape), torch.bfloat16)
        pages, context = plan_memory(
            ModelSettings(role),
            model_context=131_072,
            needed=working,
            page_bytes=page_bytes,
            available=free,
            default_limit=device.draft_kv_bytes if role == "D" else None,
        )
        free -= pages * page_bytes + working
        assert context > 4096
    assert free > 0


def test_the_kv_is_sized_from_what_is_free_after_the_weights_have_loaded(zoo, gpu, monkeypatch):
    monkeypatch.setattr(HostGpu, "free_memory", iter([10**9, 10**9, 10**7]).__next__)
    runner = ModelRunner(
        ModelSettings(zoo.target, device="cuda", max_batch=8, prefill_chunk=8, dtype=Dtype.FLOAT32)
    )
    [cache] = runner.executor.caches.values()
    assert 3 * 10**6 < cache.nbytes < 4 * 10**6
