import numpy as np
import pytest
import torch

from draftwire.backends import reference
from draftwire.backends.base import Activation, NormWeights
from draftwire.backends.cpu import layers
from draftwire.weights.formats import Format, Int8Format
from tests.support.quantised import rounded

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear_of(weight, bias=None):
    return layers.Linear.of(weight, bias)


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
    linear = linear_of(weight, bias)
    for rows in [*range(15), 97, 200]:
        x = torch.randn(rows, inputs)
        assert_near(linear(x), reference.linear(x.double(), weight, bias), 1e-4)


@DTYPES
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(531, 257), (1700, 2050)], ids=["narrow", "packed"]
)
def test_a_linear_row_has_the_same_bits_in_any_batch(dtype, outputs, inputs):
    linear = linear_of(torch.randn(outputs, inputs).to(dtype), torch.randn(outputs))
    assert_rows_are_independent(linear, torch.randn(200, inputs))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (1100, 65), (1700, 2050)])
def test_an_8_bit_linear_is_the_product_with_weights_within_half_a_step(outputs, inputs):
    weight, bias = torch.randn(outputs, inputs) * torch.rand(outputs, 1), torch.randn(outputs)
    weight[3:4] = 0
    linear = layers.Linear.of(encoded := Int8Format(torch.float32).encode(weight), bias)
    held = linear.rows(torch.arange(outputs))
    assert ((held - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    for rows in [*range(15), 97]:
        x = torch.randn(rows, inputs)
        assert_near(linear(x), reference.linear(rounded(x, encoded).double(), held, bias), 1e-4)


def test_linear_has_the_same_bits_on_any_number_of_threads(kernels):
    linear, x = linear_of(torch.randn(999, 70).bfloat16()), torch.randn(2, 70)
    expected = linear(x)
    for threads in (1, 2, 7):
        kernels.set_thread_count(threads)
        assert torch.equal(linear(x), expected)


@DTYPES
def test_an_embedding_reads_the_rows_of_a_packed_weight(dtype):
    weight, tokens = torch.randn(70, 13).to(dtype), torch.randperm(70)
    assert torch.equal(linear_of(weight).rows(tokens), weight[tokens].float())


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_rms_norm_matches_its_reference_in_any_batch(width):
    weight, x = torch.randn(width), 30 * torch.randn(100, width)
    norm = layers.norm(NormWeights(weight, 1e-5))
    assert_near(norm(x), reference.rms_norm(x.double(), weight, 1e-5), 1e-6)
    assert_rows_are_independent(norm, x)


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_layer_norm_matches_its_reference_in_any_batch(width):
    (weight, bias), x = torch.randn(2, width), 30 * torch.randn(100, width) + 20
    norm = layers.norm(NormWeights(weight, 1e-5, bias))
    assert_near(norm(x), reference.layer_norm(x.double(), weight, bias, 1e-5), 1e-6)
    assert_rows_are_independent(norm, x)


@pytest.mark.parametrize("width", [1, 31, 64, 577])
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_an_activation_matches_its_reference_in_any_batch(kernels, activation, gated, width):
    def activate(x):
        out = torch.empty(len(x), width)
        kernels.activate(kernels.Activation[activation.name], x.numpy(), out.numpy())
        return out

    x = torch.randn(100, (1 + gated) * width) * torch.logspace(-3, 3, 100)[:, None]
    assert_near(activate(x), reference.activate(x.double(), activation, gated=gated), 1e-6)
    assert_rows_are_independent(activate, x)


SILU = Activation.SILU


def gated(x):
    gate, up = x.chunk(2, -1)
    return layers.activate(gate, SILU) * up


def random_experts(count, rows, top_k):
    """Ours as a function of the rows' numbers, its reference, and the rows."""
    up, down = torch.randn(count, 2 * 29, 37) / 6, torch.randn(count, 37, 29) / 6
    x, chosen = torch.randn(rows, 37), torch.rand(rows, count).topk(top_k).indices
    experts = layers.Experts(up, down, Format(torch.float32))
    expected = reference.experts(x.double(), chosen, up, down, SILU).view(rows, -1)
    return lambda at: experts(x[at], chosen[at], gated).view(len(at), -1), expected, x


@pytest.mark.parametrize("top_k", [1, 3, 7])
def test_experts_match_their_reference_in_any_batch(top_k):
    experts, expected, _ = random_experts(7, 100, top_k)
    assert_near(experts(torch.arange(100)), expected, 1e-5)
    assert_rows_are_independent(experts, torch.arange(100))


def test_a_row_of_nan_spoils_no_other_row_of_its_experts():
    experts, _, x = random_experts(3, 4, 2)
    clean, x[0, 5] = experts(torch.arange(4)), torch.nan
    out = experts(torch.arange(4))
    assert out[0].isnan().all()
    assert torch.equal(out[1:], clean[1:])


def test_wrong_shapes_and_indices_are_refused(kernels):
    linear = linear_of(torch.randn(8, 4))
    with pytest.raises(ValueError, match=r"x must be \[rows, inputs\]"):
        linear(torch.randn(2, 5))
    with pytest.raises(ValueError, match="out of range"):
        linear.rows(torch.tensor([8]))
    with pytest.raises(ValueError, match="one width"):
        layers.norm(NormWeights(torch.ones(3), 1e-5))(torch.randn(2, 4))
    norm = layers.packed_norm(NormWeights(torch.ones(4), 1e-5))
    with pytest.raises(ValueError, match="do not fit each other"):
        kernels.Mlp(norm, linear.packed, kernels.Activation.SILU, linear.packed, None)


def test_an_output_that_would_need_a_copy_is_refused():
    packed = linear_of(torch.randn(8, 4)).packed
    with pytest.raises(TypeError):
        packed.apply(np.ones((2, 4), np.float32), np.empty((2, 8), np.float64))
