import numpy as np
import pytest
import torch

from draftwire.cpu import layers
from draftwire.ops import layers_reference as reference

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def assert_rows_are_independent(function, x):
    alone = torch.cat([function(row[None]) for row in x])
    for rows in [*range(2, 27), len(x)]:
        assert torch.equal(function(x[-rows:]), alone[-rows:])


@DTYPES
@pytest.mark.parametrize("biased", [False, True], ids=["no-bias", "bias"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (33, 65), (64, 128), (531, 257)])
def test_linear_matches_its_reference(dtype, biased, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs) if biased else None
    linear = layers.Linear(weight, bias)
    for rows in [*range(15), 97, 200]:
        x = torch.randn(rows, inputs)
        assert_near(linear(x), reference.linear(x.double(), weight, bias), 1e-4)


@DTYPES
def test_a_linear_row_has_the_same_bits_in_any_batch(dtype):
    linear = layers.Linear(torch.randn(531, 257).to(dtype), torch.randn(531))
    assert_rows_are_independent(linear, torch.randn(200, 257))


def test_linear_has_the_same_bits_on_any_number_of_threads(kernels):
    linear, x = layers.Linear(torch.randn(999, 70).bfloat16()), torch.randn(2, 70)
    expected = linear(x)
    for threads in (1, 2, 7):
        kernels.set_thread_count(threads)
        assert torch.equal(linear(x), expected)


@DTYPES
def test_an_embedding_reads_the_rows_of_a_packed_weight(dtype):
    weight, tokens = torch.randn(70, 13).to(dtype), torch.randperm(70)[None]
    assert torch.equal(layers.Embedding(layers.Linear(weight))(tokens), weight[tokens].float())


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_rms_norm_matches_its_reference_in_any_batch(width):
    weight, x = torch.randn(width), 30 * torch.randn(100, width)
    norm = layers.RmsNorm(weight, 1e-5)
    assert_near(norm(x), reference.rms_norm(x.double(), weight, 1e-5), 1e-6)
    assert_rows_are_independent(norm, x)


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_gated_silu_matches_its_reference_in_any_batch(width):
    x = torch.randn(100, 2 * width) * torch.logspace(-3, 3, 100)[:, None]
    assert_near(layers.gated_silu(x), reference.gated_silu(x.double()), 1e-6)
    assert_rows_are_independent(layers.gated_silu, x)


def test_wrong_shapes_and_indices_are_refused():
    linear = layers.Linear(torch.randn(8, 4))
    with pytest.raises(ValueError, match=r"x must be \[rows, inputs\]"):
        linear(torch.randn(2, 5))
    with pytest.raises(ValueError, match="out of range"):
        layers.Embedding(linear)(torch.tensor([8]))
    with pytest.raises(ValueError, match="one width"):
        layers.RmsNorm(torch.ones(3), 1e-5)(torch.randn(2, 4))


def test_an_output_that_would_need_a_copy_is_refused():
    packed = layers.Linear(torch.randn(8, 4)).packed
    with pytest.raises(TypeError):
        packed.apply(np.ones((2, 4), np.float32), np.empty((2, 8), np.float64))
