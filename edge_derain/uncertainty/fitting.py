"""Fitting of alpha, beta and sigma to an error histogram.

Each is a smooth correction to the nominal value, piecewise linear in the scale code. Errors are
heavy-tailed, so a single table row has too few of the large errors that determine its fit.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, sparse, special

from edge_derain.runtime.checks.error_histogram import ErrorHistogram, PixelClass
from edge_derain.runtime.checks.metrics import MIN_PROBABILITY
from edge_derain.runtime.checks.refit import BIN_STARTS, COVERAGE_LEVELS
from edge_derain.runtime.inference.tables import SHAPE_BINS, TABLE_ROW_COUNT
from edge_derain.uncertainty.distribution import compute_alpha
from edge_derain.uncertainty.tabulation import build_nominal_tables, compute_nominal_parameters

KNOT_COUNT = 65
BETA_BOUNDS = 0.08, 4.0
# The penalty weights were chosen by cross-validation on the training split.
COVERAGE_WEIGHTS: dict[PixelClass, float] = {"all": 20.0, "rain": 2.0}
DISTRIBUTION_SMOOTHNESS_WEIGHT = 0.1
SIGMA_SMOOTHNESS_WEIGHT = 0.01
RIDGE_WEIGHT = 0.002

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Maps corrections (fields x table rows) to the mean loss per value and its gradient."""


def fit_parameters(counts: ErrorHistogram) -> dict[str, np.ndarray]:
    """Return alpha, beta and sigma for each table row, as float32."""
    alpha, beta = _fit_distribution(counts)
    fitted = {"alpha": alpha, "beta": beta, "sigma": _fit_sigma(counts)}
    return {name: values.astype(np.float32) for name, values in fitted.items()}


def _compute_frequencies(counts: ErrorHistogram, pixel_class: PixelClass = "all") -> np.ndarray:
    """Return the fraction of values, indexed by (is open-ended, table row, error)."""
    total = np.zeros(2 * TABLE_ROW_COUNT * 256)
    for row, error, open_ended, occurrences in counts.iter_groups(pixel_class):
        np.add.at(total, (open_ended * TABLE_ROW_COUNT + row) * 256 + error, occurrences)
    return total.reshape(2, TABLE_ROW_COUNT, 256) / max(total.sum(), 1)


def _fit_distribution(counts: ErrorHistogram) -> tuple[np.ndarray, np.ndarray]:
    """Maximize the likelihood, with a penalty on the squared error of the coverage.

    Errors are not exactly generalised Gaussian, so the likelihood alone leaves a systematic
    difference between observed and nominal coverage.
    """
    mass = _compute_frequencies(counts).sum(axis=(0, 2))
    has_data = mass > 0
    binned = {
        pixel_class: np.add.reduceat(
            _compute_frequencies(counts, pixel_class)[:, has_data], BIN_STARTS, axis=2
        )
        for pixel_class in COVERAGE_WEIGHTS
    }
    populations = np.array([frequencies.sum(axis=0) for frequencies in binned.values()])
    weights = np.array([*COVERAGE_WEIGHTS.values()]) * populations.any(axis=(1, 2))
    # As in the Anderson-Darling statistic, errors near coverage 0 and 1 have more weight.
    weights = weights[:, None] / (COVERAGE_LEVELS * (1 - COVERAGE_LEVELS) * len(COVERAGE_LEVELS))
    nominal_deviation, nominal_beta = compute_nominal_parameters()

    def apply_corrections(corrections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beta = (nominal_beta * np.exp(corrections[1])).clip(*BETA_BOUNDS)
        return compute_alpha(nominal_deviation * np.exp(corrections[0]), beta), beta

    def score_rows(corrections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        alpha, beta = (values[has_data, None] for values in apply_corrections(corrections))
        tail = special.gammaincc(1 / beta, ((BIN_STARTS[1:] - 0.5) / alpha) ** beta)
        return _compute_row_scores(tail, binned["all"], populations)

    def compute_loss(corrections: np.ndarray) -> tuple[float, np.ndarray]:
        nll, covered = score_rows(corrections)
        coverage_error = covered.sum(axis=0) - COVERAGE_LEVELS
        # SciPy has no derivative of the incomplete gamma function in its shape parameter. Rows are
        # independent, so one finite difference over all rows gives each row's gradient.
        step, gradient = 1e-6, np.zeros_like(corrections)
        for field, perturbation in enumerate(step * np.eye(2)):
            perturbed_nll, perturbed_covered = score_rows(corrections + perturbation[:, None])
            penalty = (2 * weights * coverage_error * (perturbed_covered - covered)).sum(
                axis=(1, 2)
            )
            gradient[field, has_data] = (perturbed_nll - nll + penalty) / step
        return nll.sum() + (weights * coverage_error**2).sum(), gradient

    return apply_corrections(
        _fit_smooth_corrections(
            compute_loss, 2, mass, DISTRIBUTION_SMOOTHNESS_WEIGHT / counts.image_count
        )
    )


def _compute_row_scores(
    tail: np.ndarray, frequencies: np.ndarray, populations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's term of the NLL, and of each population's coverage at COVERAGE_LEVELS."""
    survival_inclusive = np.pad(tail, ((0, 0), (1, 0)), constant_values=1)
    bin_probability = -np.diff(survival_inclusive, append=0)
    one_sided_survival = np.column_stack([1 - tail[:, 0] / 2, tail / 2])
    probability = np.stack([bin_probability, one_sided_survival]).clip(min=0) + MIN_PROBABILITY
    # In place, because this array is the largest of the fit.
    covered_fraction = COVERAGE_LEVELS - 1 + survival_inclusive[..., None]
    covered_fraction /= probability[0, ..., None]
    covered_fraction.clip(0, 1, out=covered_fraction)
    nll = -(frequencies * np.log(probability)).sum(axis=(0, 2))
    return nll, populations.swapaxes(0, 1) @ covered_fraction


def _fit_sigma(counts: ErrorHistogram) -> np.ndarray:
    """Maximize the Gaussian likelihood, whose optimum is the RMS for any error distribution."""
    frequencies = _compute_frequencies(counts).sum(axis=0)
    mass, squares = frequencies.sum(axis=1), frequencies @ np.arange(256) ** 2
    nominal = build_nominal_tables().sigma.astype(float) ** 2 + 0.05

    def compute_loss(corrections: np.ndarray) -> tuple[float, np.ndarray]:
        ratio = squares / (nominal * np.exp(corrections))
        return (ratio + mass * corrections).sum() / 2, (mass - ratio) / 2

    (correction,) = _fit_smooth_corrections(
        compute_loss, 1, mass, SIGMA_SMOOTHNESS_WEIGHT / counts.image_count
    )
    return np.sqrt(nominal * np.exp(correction)).clip(max=255)


def _fit_smooth_corrections(
    compute_loss: Loss, field_count: int, mass: np.ndarray, smoothness_weight: float
) -> np.ndarray:
    """Return the corrections (fields x table rows) that minimize the loss plus roughness."""
    knots, codes = np.linspace(0, 255, KNOT_COUNT), np.arange(256)
    along_scale = np.column_stack([np.interp(codes, knots, hat) for hat in np.eye(KNOT_COUNT)])
    basis = sparse.csr_array(np.kron(np.eye(SHAPE_BINS), along_scale))
    differences = np.vstack(
        [
            np.kron(np.eye(SHAPE_BINS), np.diff(np.eye(KNOT_COUNT), axis=0)),
            np.kron(np.diff(np.eye(SHAPE_BINS), axis=0), np.eye(KNOT_COUNT)),
        ]
    )
    roughness = smoothness_weight * (
        differences.T @ differences + RIDGE_WEIGHT * np.eye(basis.shape[1])
    )
    # The data per knot varies by a factor of 1e6. Whitening equalizes their convergence rates.
    curvature = (basis.T @ (mass[:, None] * basis)).toarray() + roughness
    whitening = linalg.inv(linalg.cholesky(curvature))

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        knot_values = flat.reshape(field_count, -1) @ whitening.T
        value, gradient = compute_loss((knot_values @ basis.T).clip(-20, 20))
        penalty_gradient = knot_values @ roughness
        return value + (penalty_gradient * knot_values).sum() / 2, (
            (gradient @ basis + penalty_gradient) @ whitening
        ).ravel()

    start = np.zeros(field_count * basis.shape[1])
    options = {"maxiter": 100, "ftol": 1e-7}
    solution = optimize.minimize(
        compute_objective, start, jac=True, method="L-BFGS-B", options=options
    )
    return solution.x.reshape(field_count, -1) @ whitening.T @ basis.T
