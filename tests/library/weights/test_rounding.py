"""A draft's weights in 4 and 5 bits."""

import pytest
import torch

from draftwire.weights.formats import ROUNDED
from draftwire.weights.quantised import Quantised
from tests.support.quantised import random_quantised, stored_bytes


@pytest.mark.parametrize(
    "shape", [(9000, 64), (7, 83), (3, 9, 70)], ids=["pieces", "odd", "experts"]
)
@pytest.mark.parametrize(("bits", "steps"), [(4, 15), (5, 8)])
def test_no_weight_moves_by_more_than_its_groups_step_allows(bits, steps, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.logspace(-2, 1, shape[-2])[:, None]
    weight[..., 0, :32], weight[..., 1, :32] = 0, 0.5
    given, held = weight.clone(), ROUNDED[bits](torch.float32)
    encoded = held.encode(given)
    errors = (encoded.dequantise() - weight).split(32, -1)
    for error, group in zip(errors, weight.split(32, -1), strict=True):
        assert (error.abs().amax(-1) <= 1.02 * group.abs().amax(-1) / steps / (bits - 3)).all()
    assert torch.equal(given, weight)
    assert stored_bytes(encoded) <= held.held_bytes(shape) < 1.4 * stored_bytes(encoded)


@pytest.mark.parametrize(
    ("layout", "bits"), [("8", 4), ("fp8", 4), ("6", 4), ("5", 5), ("4-sorted", 4)]
)
def test_only_4_bits_round_what_is_quantised_already(layout, bits):
    weight = random_quantised(layout, 40, 256)
    encoded = ROUNDED[4](torch.bfloat16).encode(weight)
    assert encoded.coding.bits == bits
    assert (
        encoded.dequantise() - weight.dequantise()
    ).abs().max() < weight.dequantise().abs().max() / 14
    assert ROUNDED[5](torch.bfloat16).encode(weight) is weight


def test_a_router_is_not_rounded():
    held = ROUNDED[4](torch.bfloat16)
    assert not isinstance(router := held.encode(torch.randn(128, 2048)), Quantised)
    assert held.held_bytes(router.shape) == router.nbytes
