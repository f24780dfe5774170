import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from scipy import stats

from edge_derain.models.prediction import Prediction
from edge_derain.training.likelihood import PixelLikelihood
from edge_derain.training.losses import REFERENCE_COVERAGE, LossWeights, Objective
from edge_derain.training.recipes import FAST_LOSSES, PAPER_RECIPES
from edge_derain.training.samples import Sample
from edge_derain.uncertainty.distribution import (
    compute_alpha,
    decode_beta,
    decode_standard_deviation,
)

LIKELIHOOD = PixelLikelihood()


def to_input_units(levels):
    return torch.as_tensor(levels, dtype=torch.float32).reshape(1, -1, 1, 1) / 128 - 1


def compute_level_probabilities(image, scale_code, shape_code):
    nll = LIKELIHOOD(
        to_input_units([image]),
        to_input_units(range(256)),
        to_input_units([scale_code, shape_code]),
    )
    return (-nll).exp().flatten().numpy()


@given(strategies.integers(0, 255), strategies.integers(0, 255), strategies.integers(0, 255))
def test_likelihood_matches_scipy_gennorm_over_8_bit_bins(image, scale, shape):
    beta = decode_beta(shape)
    distribution = stats.gennorm(
        beta, loc=image, scale=compute_alpha(decode_standard_deviation(scale), beta)
    )
    expected = np.diff(distribution.cdf([-np.inf, *np.arange(0.5, 255), np.inf]))
    actual = compute_level_probabilities(image, scale, shape)
    assert distribution.std() == pytest.approx(decode_standard_deviation(scale))
    assert actual.sum() == pytest.approx(1, abs=0.005)
    assert np.abs(actual - expected).sum() < 0.005


@pytest.mark.parametrize(("deviation", "beta"), [(2.0, 0.6), (6.0, 1.0), (4.0, 2.0)])
def test_likelihood_gradient_descent_recovers_scale_and_shape(deviation, beta):
    errors = stats.gennorm(beta, scale=compute_alpha(deviation, beta)).rvs(20_000, random_state=0)
    clean = to_input_units((128 + errors).round().clip(0, 255))
    codes = to_input_units([128, 128]).requires_grad_()
    optimizer = torch.optim.Adam([codes], lr=0.03)
    for _ in range(150):
        optimizer.zero_grad()
        LIKELIHOOD(to_input_units([128]), clean, codes).mean().backward()
        optimizer.step()
    scale_code, shape_code = ((codes.detach().flatten() + 1) * 128).tolist()
    assert decode_standard_deviation(scale_code) == pytest.approx(deviation, rel=0.05)
    assert decode_beta(shape_code) == pytest.approx(beta, rel=0.08)


@pytest.mark.parametrize("losses", [FAST_LOSSES, *(r.losses for r in PAPER_RECIPES.values())])
@pytest.mark.parametrize("code", [-5.0, 0.0, 5.0])
def test_objective_has_finite_gradients_for_exact_pixels_and_out_of_range_codes(losses, code):
    image = torch.zeros(1, 3, 8, 8)
    residual = torch.zeros(1, 3, 8, 8, requires_grad=True)
    codes = torch.full((1, 2, 8, 8), code, requires_grad=True)
    terms = Objective(losses)(
        Prediction(residual, codes), Sample({"frame": image}, image), image - image
    )
    sum(terms.values()).backward()
    assert terms["uncertainty"] >= 0  # a density would be unbounded below
    assert residual.grad.isfinite().all() and codes.grad.isfinite().all()


@pytest.mark.parametrize("moves", [False, True])
def test_likelihood_gradient_reaches_image_only_if_enabled(moves):
    weights = LossWeights(0, 0, 0, uncertainty=1, likelihood_moves_image=moves)
    residual = torch.full((1, 3, 4, 4), 0.05, requires_grad=True)
    image, codes = torch.zeros(1, 3, 4, 4), torch.zeros(1, 2, 4, 4)
    terms = Objective(weights)(
        Prediction(residual, codes), Sample({"frame": image}, image), image - image
    )
    sum(terms.values()).backward()
    assert bool(residual.grad.sum() > 0) == moves


def test_objective_of_paper_recipe_sums_over_three_scales():
    rainy, clean = torch.zeros(1, 3, 8, 8), torch.full((1, 3, 8, 8), 0.5)  # 0.25 of the range
    coarse = torch.zeros(1, 3, 4, 4), torch.zeros(1, 3, 2, 2)
    prediction = Prediction(torch.zeros(1, 3, 8, 8), torch.zeros(1, 2, 8, 8), coarse)
    terms = Objective(PAPER_RECIPES["paper"].losses)(
        prediction, Sample({"frame": rainy}, clean), clean - rainy
    )
    assert terms["content"] == pytest.approx(3 * 0.25)
    # A constant error is all in the real part of one coefficient.
    assert terms["frequency"] == pytest.approx(0.1 * 3 * 0.25 / 2)


@pytest.mark.parametrize(
    ("coverage", "odds_factor"), [(0.01, 3.38), (REFERENCE_COVERAGE, 3), (0.5, 1.71), (0.99, 1.42)]
)
def test_boldness_multiplies_odds_of_rain_more_at_lower_coverage(coverage, odds_factor):
    """All pixels have the same input and residual, but only `coverage` of them are streaks."""
    rainy = torch.zeros(1, 3, 10, 10)
    clean = rainy - 0.5 * (torch.arange(100) < round(100 * coverage)).view(10, 10)
    objective = Objective(LossWeights(0, 0, rmse=1, uncertainty=0, boldness=3))

    def compute_loss(removed_fraction):
        prediction = Prediction(
            torch.full_like(rainy, -0.5 * removed_fraction), torch.zeros(1, 2, 10, 10)
        )
        return objective(prediction, Sample({"frame": rainy}, clean), clean - rainy)["rmse"]

    odds = odds_factor * coverage / (1 - coverage)
    assert min(np.arange(0, 1.2, 0.005), key=compute_loss) == pytest.approx(
        odds / (1 + odds), abs=0.005
    )


@pytest.mark.parametrize(("boldness", "streak_pixels"), [(0.5, 1), (0.01, 30), (100, 100)])
def test_objective_is_finite_for_any_boldness(boldness, streak_pixels):
    rainy, codes = torch.zeros(1, 3, 10, 10), torch.zeros(1, 2, 10, 10)
    sample = Sample(
        {"frame": rainy}, rainy - 0.5 * (torch.arange(100) < streak_pixels).view(10, 10)
    )
    objective = Objective(LossWeights(1, 0, rmse=1, uncertainty=0, boldness=boldness))
    assert sum(objective(Prediction(rainy, codes), sample, sample.residual).values()).isfinite()
