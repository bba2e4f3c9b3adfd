from functools import partial

import numpy as np
import pytest
import torch

from draftwire.backends import reference
from draftwire.backends.cpu import layers
from draftwire.models.blueprint import Activation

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
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(531, 257), (1700, 2050)], ids=["narrow", "packed"]
)
def test_a_linear_row_has_the_same_bits_in_any_batch(dtype, outputs, inputs):
    linear = layers.Linear(torch.randn(outputs, inputs).to(dtype), torch.randn(outputs))
    assert_rows_are_independent(linear, torch.randn(200, inputs))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (1100, 65), (1700, 2050)])
def test_an_8_bit_linear_is_the_product_with_weights_within_half_a_step(outputs, inputs):
    weight, bias = torch.randn(outputs, inputs) * torch.rand(outputs, 1), torch.randn(outputs)
    weight[3:4] = 0
    linear = layers.Linear(weight, bias, int8=True)
    held = linear.rows(np.arange(outputs))
    assert ((held - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    for rows in [*range(15), 97]:
        x = torch.randn(rows, inputs)
        assert_near(linear(x), reference.linear(x.double(), held, bias), 1e-4)


def test_linear_has_the_same_bits_on_any_number_of_threads(kernels):
    linear, x = layers.Linear(torch.randn(999, 70).bfloat16()), torch.randn(2, 70)
    expected = linear(x)
    for threads in (1, 2, 7):
        kernels.set_thread_count(threads)
        assert torch.equal(linear(x), expected)


@DTYPES
def test_an_embedding_reads_the_rows_of_a_packed_weight(dtype):
    weight, tokens = torch.randn(70, 13).to(dtype), torch.randperm(70)
    assert torch.equal(layers.Linear(weight).rows(tokens.numpy()), weight[tokens].float())


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_rms_norm_matches_its_reference_in_any_batch(width):
    weight, x = torch.randn(width), 30 * torch.randn(100, width)
    norm = partial(layers.apply, layers.norm(weight, None, 1e-5))
    assert_near(norm(x), reference.rms_norm(x.double(), weight, 1e-5), 1e-6)
    assert_rows_are_independent(norm, x)


@pytest.mark.parametrize("width", [1, 31, 64, 577])
def test_layer_norm_matches_its_reference_in_any_batch(width):
    (weight, bias), x = torch.randn(2, width), 30 * torch.randn(100, width) + 20
    norm = partial(layers.apply, layers.norm(weight, bias, 1e-5))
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


@pytest.mark.parametrize("width", [1, 31, 577])
def test_a_soft_cap_keeps_the_precision_of_small_values_in_any_batch(width):
    def capped(x):
        layers.soft_cap(x := x.clone(), 30)
        return x

    x = torch.randn(100, width) * torch.logspace(-6, 4, 100)[:, None]
    x[:3, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    expected = reference.soft_cap(x.double(), 30)
    torch.testing.assert_close(capped(x).double(), expected, rtol=4e-7, atol=0, equal_nan=True)
    assert_rows_are_independent(capped, x[3:])


def random_mlp(activation=Activation.SILU, *, gated=True):
    """Ours, and its reference."""
    up, down = torch.randn((1 + gated) * 29, 37) / 6, torch.randn(37, 29) / 6
    expected = partial(reference.mlp, up=up, down=down, activation=activation)
    return layers.mlp(layers.Linear(up), layers.Linear(down), activation), expected


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_an_mlp_matches_its_reference(gated):
    (mlp, expected), x = random_mlp(Activation.GELU_TANH, gated=gated), torch.randn(9, 37)
    assert_near(layers.apply(mlp, x), expected(x.double()), 1e-5)


@pytest.mark.parametrize("top_k", [1, 3, 7])
@pytest.mark.parametrize("renormalise", [False, True], ids=["of-all", "renormalised"])
def test_a_mixture_matches_its_reference_in_any_batch(kernels, top_k, renormalise):
    experts, references = zip(*(random_mlp() for _ in range(7)), strict=True)
    router, x = torch.randn(7, 37) / 6, torch.randn(100, 37)
    router[5] = router[2]  # a tie in every row
    mixture = kernels.Mixture(layers.Linear(router).packed, experts, top_k, renormalise)
    scores, outputs = (x.double()[:, None] * router).sum(-1), [f(x.double()) for f in references]
    expected = reference.mixture(scores, outputs, top_k, renormalise=renormalise)
    assert_near(layers.apply(mixture, x), expected, 1e-5)
    assert_rows_are_independent(partial(layers.apply, mixture), x)


def test_a_row_of_nan_spoils_no_other_row_of_a_mixture(kernels):
    experts, x = [random_mlp()[0] for _ in range(3)], torch.randn(4, 37)
    mixture = kernels.Mixture(layers.Linear(torch.randn(3, 37)).packed, experts, 2, True)
    clean, x[0, 5] = layers.apply(mixture, x), torch.nan
    out = layers.apply(mixture, x)
    assert out[0].isnan().all()
    assert torch.equal(out[1:], clean[1:])


def test_wrong_shapes_and_indices_are_refused(kernels):
    linear = layers.Linear(torch.randn(8, 4))
    with pytest.raises(ValueError, match=r"x must be \[rows, inputs\]"):
        linear(torch.randn(2, 5))
    with pytest.raises(ValueError, match="out of range"):
        linear.rows(np.array([8]))
    with pytest.raises(ValueError, match="one width"):
        layers.apply(layers.norm(torch.ones(3), None, 1e-5), torch.randn(2, 4))
    with pytest.raises(ValueError, match="do not fit each other"):
        layers.mlp(linear, linear, Activation.SILU)
    router = layers.Linear(torch.randn(1, 37)).packed
    with pytest.raises(ValueError, match="score each expert"):
        kernels.Mixture(router, [], 1, False)
    with pytest.raises(ValueError, match="top_k must be"):
        kernels.Mixture(router, [random_mlp()[0]], 2, False)


def test_an_output_that_would_need_a_copy_is_refused():
    packed = layers.Linear(torch.randn(8, 4)).packed
    with pytest.raises(TypeError):
        packed.apply(np.ones((2, 4), np.float32), np.empty((2, 8), np.float64))
