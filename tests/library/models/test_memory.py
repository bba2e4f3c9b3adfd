"""How Llama-3.1-8B and its drafts share real cards. They load as shapes, with no values."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from drafter_svc.methods.eagle3 import Eagle3Drafter
from drafter_svc.methods.heads.target import Target
from drafter_svc.methods.neural import NeuralDrafter
from drafter_svc.settings import DrafterSettings
from draftwire.backends.cuda import gpu as hardware
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.cache.span import PAGE_SIZE
from draftwire.models.causal import CausalModel
from draftwire.models.memory import FEATURES_HEADROOM, Neighbour
from draftwire.models.model import Model
from draftwire.models.runner import ModelRunner, Runner
from draftwire.settings import Dtype, ModelSettings
from draftwire.weights.formats import Format
from draftwire_cli.options import DEFAULT_PAIR
from tests.support.host_gpu import HostGpu
from tests.support.llamas import LLAMA_1B, LLAMA_8B, eagle3_head, llama_config, save_tokenizer

PUBLISHED = Path(__file__).parents[2] / "model_types/published"
GIB = 2**30
CARDS = {"L4": 22.03 * GIB, "RTX-4090": 23.64 * GIB, "H100": 79.19 * GIB}  # as torch finds them
CONTEXT_BYTES = 0.45e9  # an allowance for each process
TOKEN_FEATURES = 3 * 4096 * 2
SETTINGS = ModelSettings(device="cuda")


class ShapesOnly:
    has_quantised_gguf = False

    def __contains__(self, name):
        return not name.endswith(
            ("bias", "_norm.weight", "t2d", "head.head.weight", ".1.input_layernorm.weight")
        )

    def find(self, stored):
        return stored.tied_to[0] if stored.tied_to else stored.name

    def read(self, stored):
        is_table = stored.name == "d2t"
        return (
            torch.zeros(stored.shape) if is_table else torch.empty(stored.held_shape, device="meta")
        )

    def dtype(self, tensors):
        return torch.bfloat16

    def quantised_bytes(self, stored):
        return 0

    def fingerprint(self):
        return ""

    def require_all_read(self):
        pass


class Card(HostGpu):
    """Counts what the plans say that they take."""

    device, processors = torch.device("meta"), 132

    def __init__(self, total, target, monkeypatch):
        self.total_memory, self.free, self._target = int(total), total - 2 * CONTEXT_BYTES, target

        def load(model, loader):
            self.free -= model.held_bytes(Format(torch.bfloat16))

        def executor(backend, plan, sizes, dtype, capacity):
            self.free -= sizes.bytes(plan.page_bytes(2))
            self.free -= backend.working_bytes(capacity, dtype)

        for owner in (Model, CausalModel):
            monkeypatch.setattr(owner, "load", load)
        monkeypatch.setattr(CudaBackend, "executor", executor)
        monkeypatch.setattr(hardware, "Gpu", lambda _: self)
        for owner, name in (
            (CudaBackend, "check_kernels"),
            (Runner, "prepare"),
            (NeuralDrafter, "prepare_choice"),
        ):
            monkeypatch.setattr(owner, name, lambda *_: None)

    def free_memory(self):
        return int(self.free)

    def target(self, neighbour=Neighbour):
        """Its KV's tokens."""
        return self._tokens(self._target.model, draft=False, neighbour=neighbour)

    def head(self):
        config, _ = eagle3_head(LLAMA_8B, 32_000)
        head = Eagle3Drafter(
            DrafterSettings(ModelSettings("h", device="cuda")), config, ShapesOnly(), self._target
        )
        self.draft_tokens = head.pool.size * PAGE_SIZE
        return Neighbour(has_loaded=True, is_only=True, aux_layers=head.features.layers)

    def small_model(self):
        model = CausalModel(llama_config(LLAMA_1B, context=131_072))
        self.draft_tokens = self._tokens(model, draft=True, neighbour=self._target.as_neighbour)
        return Neighbour(has_loaded=True, is_only=True)

    def _tokens(self, model, **options):
        return (
            Runner(model, ShapesOnly, SETTINGS, CudaBackend(self), **options).pool.size * PAGE_SIZE
        )


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama_config(LLAMA_8B, context=131_072).save_pretrained(folder)
    save_tokenizer(folder, 10)
    return Target.of(ModelSettings(str(folder)))


@pytest.fixture
def card(target, monkeypatch):
    return lambda name: Card(CARDS[name], target, monkeypatch)


@pytest.mark.parametrize("is_first", [True, False], ids=["draft-first", "target-first"])
@pytest.mark.parametrize(
    ("name", "draft", "least"),
    [
        ("L4", "head", 8192),
        ("RTX-4090", "head", 16_384),
        ("H100", "head", 300_000),
        ("L4", "small_model", 8192),
        ("RTX-4090", "small_model", 16_384),
        ("H100", "small_model", 350_000),
    ],
)
def test_a_target_that_has_met_its_draft_takes_what_that_leaves(card, name, draft, least, is_first):
    gpu = card(name)
    load = getattr(gpu, draft)
    tokens = gpu.target(partial(Neighbour, *load()) if is_first else load)
    assert tokens >= least
    assert gpu.draft_tokens >= min(least // 2, 100_000)
    assert gpu.free - (draft == "head") * (tokens * TOKEN_FEATURES + FEATURES_HEADROOM) > 2**28


def test_a_target_with_no_draft_takes_most_of_an_h100_and_leaves_room_for_one(card):
    gpu = card("H100")
    tokens = gpu.target()
    assert gpu.free < gpu.total_memory / 4
    gpu.head()
    assert gpu.free > tokens * TOKEN_FEATURES + FEATURES_HEADROOM


def test_a_target_whose_drafter_needs_no_gpu_takes_nine_tenths_of_an_h100(card):
    gpu = card("H100")
    gpu.target(partial(Neighbour, has_loaded=True, is_only=True))
    assert gpu.free < gpu.total_memory / 10


@pytest.mark.parametrize(("name", "least", "drafts"), [("L4", 8192, 1), ("H100", 250_000, 3)])
def test_a_verifier_of_its_own_leaves_room_for_more_drafters_if_any_could_fit(
    card, name, least, drafts
):
    gpu = card(name)
    tokens = gpu.target(lambda: gpu.head()._replace(is_only=False))
    assert tokens >= least
    gpu.free -= tokens * TOKEN_FEATURES
    for _ in range(drafts - 1):
        gpu.free -= CONTEXT_BYTES
        gpu.head()
    assert gpu.free > 2**28


@pytest.mark.parametrize("name", ["L4", "RTX-4090"])
def test_a_head_still_fits_if_it_comes_late(card, name):
    gpu = card(name)
    assert gpu.target() >= 16_384
    gpu.head()
    assert gpu.draft_tokens >= 8192


@pytest.mark.parametrize(
    ("draft_device", "shares"), [(None, True), ("cuda:0", True), ("cuda:1", False)]
)
def test_a_pairs_memory_fraction_is_the_targets_where_they_share_a_gpu(
    card, target, draft_device, shares
):
    asked = ModelSettings(device="cuda", memory_fraction=0.8)
    settings = replace(DEFAULT_PAIR, target=asked, draft_device=draft_device).drafter().model
    model, backend = CausalModel(llama_config(LLAMA_1B, context=131_072)), CudaBackend(card("H100"))
    draft = Runner(model, ShapesOnly, settings, backend, draft=True, neighbour=target.as_neighbour)
    assert (draft.pool.size * PAGE_SIZE < 200_000) == shares


def test_a_recurrent_draft_starts_in_the_least_room_that_a_draft_gets(card):
    config = AutoConfig.from_pretrained(PUBLISHED / "Qwen3.5-0.8B.json").get_text_config()
    model, backend, target = CausalModel(config), CudaBackend(card("L4")), Neighbour(18 * 10**9)
    draft = Runner(model, ShapesOnly, SETTINGS, backend, draft=True, neighbour=lambda: target)
    assert draft.max_context > 2048


def test_the_kv_is_sized_from_what_is_free_after_the_weights_have_loaded(zoo, gpu, monkeypatch):
    monkeypatch.setattr(HostGpu, "free_memory", iter([10**9, 10**9, 10**7]).__next__)
    runner = ModelRunner(
        ModelSettings(zoo.target, device="cuda", max_batch=8, prefill_chunk=8, dtype=Dtype.FLOAT32)
    )
    [cache] = runner.executor.caches.values()
    assert 3 * 10**6 < cache.nbytes < 4 * 10**6
