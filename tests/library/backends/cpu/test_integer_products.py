from dataclasses import replace

import psutil
import pytest
import torch

from draftwire.backends import reference
from draftwire.backends.cpu.backend import CpuBackend
from draftwire.backends.cpu.layers import Linear
from draftwire.weights.formats import Format
from tests.support.quantised import LAYOUTS, random_quantised, rounded, stored_bytes

pytestmark = [pytest.mark.usefixtures("kernels")]
EACH_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@EACH_LAYOUT
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 45), (64, 256), (131, 608)])
def test_a_product_is_that_of_the_exact_weights_and_the_rounded_inputs(layout, outputs, inputs):
    weight, bias = random_quantised(layout, outputs, inputs), torch.randn(outputs)
    linear, wide = Linear.of(weight, bias), weight.dequantise()
    assert torch.equal(linear.rows(torch.arange(outputs)), wide)
    for rows in [*range(9), 17, 200]:
        x = torch.randn(rows, inputs)
        expected = reference.linear(rounded(x, weight).double(), wide, bias)
        torch.testing.assert_close(linear(x).double(), expected, rtol=1e-4, atol=1e-4)


@EACH_LAYOUT
def test_no_batch_thread_count_or_instruction_changes_a_bit(kernels, layout):
    weight, x = random_quantised(layout, 131, 608), torch.randn(200, 608)
    x[-2] = torch.nan
    linear = Linear.of(weight)
    alone = torch.cat([linear(row[None]) for row in x]).view(torch.int32)
    assert alone[-2].view(torch.float32).isnan().all()
    x[-2], alone[-2] = x[0], alone[0]
    for rows in [*range(2, 40), len(x)]:
        kernels.set_thread_count(1 + rows % 3)
        assert torch.equal(linear(x[-rows:]).view(torch.int32), alone[-rows:])
    assert torch.equal(Linear.of(weight, plain=True)(x).view(torch.int32), alone)


@EACH_LAYOUT
@pytest.mark.parametrize("plain", [False, True])
def test_the_largest_codes_and_inputs_overflow_no_sum(layout, plain):
    weight = random_quantised(layout, 2, 256)
    values = weight.coding.values().nan_to_num()
    extremes = torch.stack([values.argmax(), values.argmin()]).to(torch.uint8)
    weight = replace(weight, codes=extremes[:, None].repeat(1, 256))
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(9, 256)
    expected = reference.linear(x.double(), weight.dequantise(), None)
    torch.testing.assert_close(
        Linear.of(weight, plain=plain)(x).double(), expected, rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("layout", [*LAYOUTS, "fp16"])
def test_a_packed_matrix_takes_its_stored_size(layout):
    """Its memory is a mapping of its own, which goes when it does."""
    weight = (
        torch.ones(512, 2048).half() if layout == "fp16" else random_quantised(layout, 512, 2048)
    )
    linear, stored = Linear.of(weight), stored_bytes(weight)
    before = psutil.Process().memory_info().vms
    del linear
    assert stored <= before - psutil.Process().memory_info().vms < 1.09 * stored


def test_matrices_of_different_formats_are_joined_by_their_outputs():
    weights = random_quantised("4", 33, 96), torch.randn(5, 96), random_quantised("6", 40, 96)
    backend, x = CpuBackend(), torch.randn(3, 96)
    parts = [backend.linear(each, None, Format(torch.float16)) for each in weights]
    assert torch.equal(backend.join(parts)(x), torch.cat([each(x) for each in parts], 1))
