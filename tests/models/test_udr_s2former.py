import pytest
import torch
from torch import nn
from torch.nn import functional

from edge_derain.models.architectures import ARCHITECTURES
from edge_derain.models.udr.attention import SparseSamplingAttention, WindowAttention, to_windows
from edge_derain.models.udr.blocks import DeviationNorm
from edge_derain.models.udr.ranking import compute_constraint_matrix, compute_correlation_weights

HEIGHT, WIDTH, CHANNELS = 16, 24, 32


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def features():
    return torch.randn(2, CHANNELS, HEIGHT, WIDTH)


def make_sparse_attention(shift=(0.0, 0.0), stretch=(0.0, 0.0)):
    """Return sparse sampling attention with one shift for all windows and a large position bias."""
    attention = SparseSamplingAttention(CHANNELS).requires_grad_(False)
    nn.init.normal_(attention.positions)
    attention.project.reset_parameters()
    for layer, value in (attention.shift, shift), (attention.stretch, stretch):
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(value).repeat(attention.heads))
    return attention


def compute_reference_attention(
    attention, features, get_source_pixel=lambda top, left, y, x: (top + y, left + x)
):
    """Loop over windows and heads. `get_source_pixel` returns the pixel that a slot reads."""
    queries, sources = attention.query(features), attention.key_and_value(features)
    # Negative indices also wrap into this zero padding.
    sources = functional.pad(sources, (0, 16, 0, 16))
    slots = [(y, x) for y in range(8) for x in range(8)]
    offsets = torch.tensor([[(a - c + 7) * 15 + b - d + 7 for c, d in slots] for a, b in slots])
    mixed = torch.empty_like(features)
    for top in range(0, HEIGHT, 8):
        for left in range(0, WIDTH, 8):
            rows, columns = zip(
                *(get_source_pixel(top, left, *slot) for slot in slots), strict=True
            )
            for head in range(attention.heads):
                window = (
                    ...,
                    slice(16 * head, 16 * head + 16),
                    slice(top, top + 8),
                    slice(left, left + 8),
                )
                keys, values = sources[:, 32 * head : 32 * head + 32, rows, columns].mT.chunk(2, -1)
                result = functional.scaled_dot_product_attention(
                    queries[window].flatten(2).mT, keys, values, attention.positions[head, offsets]
                )
                mixed[window] = result.mT.unflatten(2, (8, 8))
    return attention.project(mixed)


def test_udr_parameter_count_matches_paper():
    network = ARCHITECTURES["udr-s2former"].network()
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(8.53e6, rel=0.01)


def test_sparse_sampling_without_shift_or_stretch_equals_window_attention(features):
    attention = make_sparse_attention()
    actual = attention(features, compute_constraint_matrix(features))
    torch.testing.assert_close(
        actual, compute_reference_attention(attention, features), atol=1e-4, rtol=0
    )
    local = WindowAttention.forward(attention, features, torch.ones(()))
    torch.testing.assert_close(actual, local, atol=1e-4, rtol=0)


def test_sparse_sampling_applies_shift_and_stretch(features):
    # One unit of shift is 4 (W - 1) / W pixels. A stretch of 2 triples offsets from the centre.
    attention = make_sparse_attention(shift=(3 * WIDTH / (4 * (WIDTH - 1)), 0), stretch=(0, 2))
    expected = compute_reference_attention(
        attention, features, lambda top, left, y, x: (top + 3 * y - 7, left + x + 3)
    )
    torch.testing.assert_close(attention(features, torch.ones(())), expected, atol=1e-4, rtol=0)


def test_sparse_sampling_depends_on_constraint_matrix(features):
    attention = make_sparse_attention()
    nn.init.normal_(attention.shift.weight)
    constrained, unconstrained = (
        attention(features, w) for w in (compute_constraint_matrix(features), 1.0)
    )
    assert not torch.allclose(constrained, unconstrained, atol=1e-2)


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (1, 2, 24, 56), (1, 2, 256, 256)])
def test_constraint_matrix_is_1_for_top_80_percent_of_each_map(shape):
    uncertainty = torch.randn(shape) * torch.rand(*shape[:2], 1, 1) + torch.randn(*shape[:2], 1, 1)
    flat = uncertainty.flatten(2)
    largest = flat.topk(int(0.8 * flat.shape[-1])).indices
    expected = torch.full_like(flat, 0.6).scatter(2, largest, 1.0).reshape(shape)
    assert torch.equal(compute_constraint_matrix(uncertainty), expected)


def test_constraint_matrix_is_all_ones_for_constant_uncertainty():
    assert compute_constraint_matrix(torch.zeros(1, 1, 8, 8)).eq(1).all()


def test_correlation_weights_are_computed_per_window(features):
    weights = compute_correlation_weights(to_windows(features))
    window = features[1, :, 8:16, 8:16].flatten(1)
    expected = torch.full((64, 64), 1.2).scatter(1, (window.T @ window).topk(51).indices, 1.0)
    assert torch.equal(weights[1, 0, 4], expected)


def test_deviation_norm_does_not_subtract_mean(features):
    shifted = features + 3
    expected = shifted / (shifted.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(DeviationNorm(CHANNELS)(shifted), expected)


def test_udr_predicts_residual_and_uncertainty_at_every_level():
    with torch.no_grad():
        prediction = ARCHITECTURES["udr-s2former"].build()(torch.zeros(1, 3, 64, 128))
    sizes = [(64 >> level, 128 >> level) for level in range(4)]
    assert [residual.shape[1:] for residual in prediction.coarse_residuals] == [
        (3, *s) for s in sizes
    ]
    assert [codes.shape[1:] for codes in prediction.coarse_uncertainties] == [
        (2, *s) for s in sizes
    ]
