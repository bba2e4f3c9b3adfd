from functools import partial

import pytest
import torch

from draftwire.backends import reference
from draftwire.backends.base import Activation
from draftwire.backends.cuda import quantised
from draftwire.backends.cuda.backend import CudaBackend
from draftwire.backends.cuda.layers import activate
from draftwire.backends.cuda.quantised import FEW_ROWS
from draftwire.weights.formats import Format
from tests.support.quantised import LAYOUTS, random_quantised, stored_bytes

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def backend(gpu, dtype):
    if dtype == torch.bfloat16 and gpu.device.type == "cpu":
        pytest.skip("Triton's interpreter has no bf16 arithmetic")
    torch.manual_seed(0)
    return CudaBackend(gpu)


def assert_close(got, expected):
    most = (1e-5 + 4 * torch.finfo(got.dtype).eps) * expected.abs().max()
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0, atol=most)


@pytest.mark.brief
@DTYPES
def test_a_product_is_that_of_the_dequantised_weights(backend, layout, dtype, monkeypatch):
    weight, bias = random_quantised(layout, 37, 301), torch.randn(37)
    linear, wide = backend.linear(weight, bias, Format(dtype)), weight.dequantise()
    tokens = torch.tensor([36, 0])
    assert torch.equal(linear.rows(backend.upload(tokens)).cpu(), wide[tokens])
    monkeypatch.setattr(quantised, "SLAB", 32)
    for rows in (1, *[16] * (backend.device.type == "cuda"), 33, FEW_ROWS + 1):
        x = torch.randn(rows, 301).to(dtype)
        assert_close(linear(backend.upload(x)), reference.linear(x.double(), wide, bias))


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
def test_a_packed_matrix_takes_its_stored_size(backend, layout, dtype):
    arrays = backend.linear(
        weight := random_quantised(layout, 8, 512), None, Format(dtype)
    ).weight.arrays
    held = sum(each.nbytes for each in arrays._replace(table=None) if each is not None)
    assert held == stored_bytes(weight)


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
def test_experts_are_those_of_the_dequantised_weights(backend, layout, dtype):
    up, down = random_quantised(layout, 3, 2 * 37, 70), random_quantised(layout, 3, 70, 37)
    x, chosen, silu = torch.randn(2, 70).to(dtype), torch.tensor([[2, 0], [0, 2]]), Activation.SILU
    experts = backend.experts(up, down, Format(dtype))
    got = experts(*map(backend.upload, (x, chosen)), partial(activate, activation=silu, gated=True))
    assert_close(
        got, reference.experts(x.double(), chosen, up.dequantise(), down.dequantise(), silu)
    )
