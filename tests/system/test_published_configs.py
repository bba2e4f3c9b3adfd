"""Published models at their full size, as shapes with no values: see model_types/published."""

import json
import math
from collections import Counter
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig

from draftwire.backends.cuda.backend import CudaBackend
from draftwire.cache.plan import CachePlan
from draftwire.cache.span import PAGE_SIZE
from draftwire.errors import StartupError
from draftwire.models.causal import CausalModel
from draftwire.models.memory import Neighbour
from draftwire.models.runner import Runner
from draftwire.models.sharding import Shard
from draftwire.settings import ModelSettings
from draftwire.weights.quantised import GROUP
from tests.support.host_gpu import HostGpu

FOLDER = Path(__file__).parents[1] / "model_types/published"
GIB = 2**30
L4, H100, H200 = 22 * GIB, 79 * GIB, 139 * GIB
CONTEXT = 32_768


class Published(NamedTuple):
    billions: float  # of weights, as its maker gives them
    # The next three are those of one rank.
    whole: int  # the values that a token keeps in the layers that see all tokens
    windowed: int  # and in those that have a window
    state: int  # the values in the matrices of a sequence's delta nets
    card: int
    ranks: int


# A token's values are layers x KV heads x head size x 2, and a state's are layers x heads x 128^2.
MODELS = {
    "Qwen3.5-0.8B": Published(0.8, 6 * 2 * 256 * 2, 0, 18 * 16 * 128**2, L4, 1),
    "Qwen3.5-27B": Published(27, 16 * 4 * 256 * 2, 0, 48 * 48 * 128**2, H100, 1),
    # The ranks of these two have one of two KV heads, and a share of 64 and 32 value heads.
    "Qwen3.5-122B-A10B": Published(122, 12 * 1 * 256 * 2, 0, 36 * 16 * 128**2, H100, 4),
    "Qwen3-Next-80B-A3B": Published(80, 12 * 1 * 256 * 2, 0, 36 * 16 * 128**2, H200, 2),
    # Only 15 and 24 of their layers have KV of their own. Their names leave their tables out.
    "gemma-4-E2B": Published(2.3, 3 * 1 * 512 * 2, 12 * 1 * 256 * 2, 0, L4, 1),
    "gemma-4-E4B": Published(4.5, 4 * 2 * 512 * 2, 20 * 2 * 256 * 2, 0, L4, 1),
    "gemma-4-31B": Published(30.7, 10 * 4 * 512 * 2, 50 * 16 * 256 * 2, 0, H100, 1),
    "gemma-4-26B-A4B": Published(25.2, 5 * 2 * 512 * 2, 25 * 8 * 256 * 2, 0, H100, 1),
    "gpt-oss-20b": Published(21, 12 * 8 * 64 * 2, 12 * 8 * 64 * 2, 0, L4, 1),
    "gpt-oss-120b": Published(117, 18 * 8 * 64 * 2, 18 * 8 * 64 * 2, 0, H100, 1),
    # Every rank keeps the whole latent.
    "DeepSeek-V3.1": Published(671, 61 * 576, 0, 0, H200, 8),
}


@cache
def fields_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def build(fields, index=0, count=1):
    shard = Shard(index, count) if count > 1 else None
    return CausalModel(AutoConfig.for_model(**deepcopy(fields)), shard)


@cache
def model_of(name):
    """The last rank's part of it, on the cards that it is meant for."""
    return build(fields_of(name), MODELS[name].ranks - 1, MODELS[name].ranks)


def shallow(name):
    """Its fields with few layers, but some of each kind. A rank cuts all of one kind alike."""
    text = (fields := deepcopy(fields_of(name))).get("text_config", fields)
    text["num_hidden_layers"] = 4
    if name.startswith("gemma"):
        text["layer_types"] = 2 * ["sliding_attention", "full_attention"]
        text["num_kv_shared_layers"] = min(2, text["num_kv_shared_layers"])
    return fields


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Building a model runs thousands of tiny operations, for which more threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class Shapes:
    """Stands for a checkpoint's weights, in the format that its config names."""

    has_quantised_gguf = False

    def __init__(self, name):
        self._method = fields_of(name).get("quantization_config", {}).get("quant_method")

    def dtype(self, tensors):
        return torch.bfloat16

    def quantised_bytes(self, stored):
        count = math.prod(stored.held_shape)
        if self._method == "fp8" and "_proj" in stored.name:
            return count + 4 * count // 128
        return count // 2 + count // 32 if self._method and ".experts." in stored.name else 0

    def fingerprint(self):
        return ""

    def require_all_read(self):
        pass


class Card(HostGpu):
    """Counts what the plan says that it takes."""

    device, processors = torch.device("meta"), 132

    def __init__(self, total, monkeypatch):
        self.total_memory, self.free = total, total - GIB // 2  # for CUDA's context

        def load(model, loader):
            self.free -= sum(map(loader.held_bytes, model.matrices()))

        def executor(backend, plan, sizes, dtype, capacity):
            self.free -= sizes.bytes(plan.page_bytes(2)) + backend.working_bytes(capacity, dtype)

        monkeypatch.setattr(CausalModel, "load", load)
        monkeypatch.setattr(CudaBackend, "executor", executor)
        monkeypatch.setattr(CudaBackend, "check_kernels", lambda *_: None)

    def free_memory(self):
        return self.free

    def load(self, name):
        settings, alone = ModelSettings(name, device="cuda"), Neighbour(0, True, True)
        model, backend = model_of(name), CudaBackend(self)
        return Runner(
            model, lambda: Shapes(name), settings, backend, draft=False, neighbour=lambda: alone
        )


def test_every_config_is_tested():
    assert {each.stem for each in FOLDER.glob("*.json")} == MODELS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_its_matrices_hold_the_published_number_of_weights(name):
    matrices = (e for e in model_of(name).matrices() if "embed_tokens_per_layer" not in e.name)
    billions = sum(math.prod(each.shape) for each in matrices) / 1e9
    assert billions == pytest.approx(MODELS[name].billions, rel=0.01, abs=0.15)


@pytest.mark.parametrize("name", MODELS)
def test_a_token_takes_only_the_cache_that_its_family_needs(name):
    model, expected = model_of(name), MODELS[name]
    page = CachePlan.of(model.attention, model.recurrences, model.context).page_bytes(2)
    assert page.pages == 2 * PAGE_SIZE * expected.whole
    if expected.state:  # which is fp32, and has the convolution's last inputs too
        assert 4 * expected.state < page.states < 1.1 * 4 * expected.state
    else:
        assert (page.window_pages, page.states) == (2 * PAGE_SIZE * expected.windowed, 0)


@pytest.mark.parametrize("name", MODELS)
def test_it_fits_its_cards_with_a_long_context(name, monkeypatch):
    card = Card(MODELS[name].card, monkeypatch)
    assert card.load(name).max_context >= CONTEXT
    assert card.free > GIB // 4


@pytest.mark.parametrize("name", ["Qwen3.5-122B-A10B", "gemma-4-31B", "DeepSeek-V3.1"])
def test_it_is_refused_by_a_card_that_is_too_small(name, monkeypatch):
    with pytest.raises(StartupError, match=f"{name} needs .* GB are free"):
        Card(L4, monkeypatch).load(name)


@pytest.mark.parametrize("name", MODELS)
def test_the_ranks_shares_add_up(name):
    whole, count = build(fields := shallow(name)), max(2, MODELS[name].ranks)
    ranks = [build(fields, index, count) for index in range(count)]
    is_quantised = "quantization_config" in fields_of(name)
    for matrix, *shares in zip(*(each.matrices() for each in (whole, *ranks)), strict=True):
        if not (cut := shares[0].cut):
            assert all(each == matrix for each in shares)
            continue
        holders = Counter(each for share in shares for each in share.cut.ranges)
        ranges = sorted(holders, key=lambda each: each.start)
        edges = [0, *(each.stop for each in ranges)]
        assert edges == [*(each.start for each in ranges), matrix.shape[cut.axis]], matrix.name
        is_shared = matrix.name.endswith(("k_proj.weight", "v_proj.weight"))  # if heads are few
        assert is_shared or {*holders.values()} == {1}, matrix.name
        if is_quantised and matrix.name.endswith(
            ("down_proj", "down_proj.weight", "o_proj.weight")
        ):
            assert not any(each % GROUP for each in edges), matrix.name
    for layer, *shares in zip(*(each.attention for each in (whole, *ranks)), strict=True):
        assert sum(each.heads for each in shares) == layer.heads
    for layer, *shares in zip(*(each.recurrences for each in (whole, *ranks)), strict=True):
        assert sum(each.state_width for each in shares) == layer.state_width

    def weights(model):
        matrices = (e for e in model.matrices() if "embed_tokens_per_layer" not in e.name)
        return sum(math.prod(each.held_shape) for each in matrices)

    assert max(map(weights, ranks)) < 1.1 * weights(whole) / count
