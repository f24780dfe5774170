"""The training objective: terms for the image, and the likelihood of its errors."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.prediction import LEVELS_PER_UNIT, Prediction
from edge_derain.training.likelihood import PixelLikelihood
from edge_derain.training.perceptual import PerceptualLoss
from edge_derain.training.samples import Sample

# 1.5 intensity levels, below which a crop's gradient stops growing. With a lower floor, rain-free
# crops dominate the loss, and the model removes only rain very similar to its training data.
RMSE_FLOOR = 6e-3
# The rain intensity from which `boldness` applies in full to a pixel.
FULL_WEIGHT_INTENSITY = 12 / LEVELS_PER_UNIT
# The fraction of streak pixels in a crop at which their weight equals `boldness`.
REFERENCE_COVERAGE = 0.05
COVERAGE_OFFSET = 0.2  # Bounds the weight of streak pixels as their fraction approaches 0.


@dataclass(frozen=True)
class LossWeights:
    """Weights of the terms, for images scaled to 0..1 as in the papers."""

    content: float
    """Mean absolute error at every output size."""
    frequency: float
    """Mean absolute error of the unnormalised 2-D Fourier transform at every output size."""
    rmse: float
    """Root mean square error of each crop, which is what PSNR rewards."""
    uncertainty: float
    """The negative log-likelihood, at every output size that has uncertainty codes."""
    psnr: float = 0.0
    """Each crop's PSNR in dB, negated, at every output size."""
    perceptual: float = 0.0
    """The distance between VGG features. It applies only if VGG weights are given."""
    coarse_outputs: float = 1.0
    """The weight of each reduced-resolution output, relative to the full-resolution one."""
    likelihood_moves_image: bool = False
    """Whether the NLL's gradient reaches the image. It downweights hard pixels and lowers PSNR."""
    boldness: float = 1.0
    """The weight of the squared error on streaks relative to other pixels, at REFERENCE_COVERAGE.

    It raises the prior odds of rain: ambiguous streaks are removed, and clear ones are unaffected.
    """


class Objective(nn.Module):
    def __init__(self, weights: LossWeights, perceptual: PerceptualLoss | None = None) -> None:
        super().__init__()
        self.weights, self.perceptual = weights, perceptual
        self.likelihood = PixelLikelihood()

    def forward(self, prediction: Prediction, sample: Sample, target: Tensor) -> dict[str, Tensor]:
        """Return the weighted terms by name. `target` is the true or the distilled residual."""
        weights, rainy, clean = self.weights, sample.rainy, sample.clean
        outputs = [(1.0, prediction.residual)]
        if weights.coarse_outputs:
            outputs += [(weights.coarse_outputs, coarse) for coarse in prediction.coarse_residuals]
        # Input units have a range of 2, so halving gives the papers' scale.
        errors = [
            (w, (residual.float() - _downsample_like(target, residual)) / 2)
            for w, residual in outputs
        ]
        if weights.boldness != 1:
            errors[0] = (
                1.0,
                errors[0][1] * _compute_pixel_weights(rainy - clean, weights.boldness).sqrt(),
            )
        if sample.weights is not None:
            errors[0] = 1.0, errors[0][1] * sample.weights.sqrt()
        uncertainties = prediction.uncertainty, *prediction.coarse_uncertainties
        nll = (
            w
            * self._compute_uncertainty_loss(
                residual, codes, *(_downsample_like(p, codes) for p in (rainy, clean))
            )
            for (w, residual), codes in zip(outputs, uncertainties, strict=False)
        )

        terms = {
            "content": weights.content * sum(w * e.abs().mean() for w, e in errors),
            "uncertainty": weights.uncertainty * sum(nll),
        }
        if weights.frequency:
            spectra = ((w, torch.view_as_real(torch.fft.fft2(e))) for w, e in errors)
            terms["frequency"] = weights.frequency * sum(w * s.abs().mean() for w, s in spectra)
        if weights.rmse:
            terms["rmse"] = weights.rmse * _compute_crop_rmse(errors[0][1]).mean()
        if weights.psnr:
            decibels = (w * 20 * _compute_crop_rmse(e).log10().mean() for w, e in errors)
            terms["psnr"] = weights.psnr * sum(decibels)
        if self.perceptual:
            distance = self.perceptual(rainy + prediction.residual.float(), rainy + target)
            terms["perceptual"] = weights.perceptual * distance
        return {name: torch.as_tensor(term) for name, term in terms.items()}

    def _compute_uncertainty_loss(
        self, residual: Tensor, codes: Tensor, rainy: Tensor, clean: Tensor
    ) -> Tensor:
        # A pixel's channel errors are correlated, so one random channel gives an unbiased estimate
        # at a third of the cost.
        channel = slice(index := int(torch.randint(3, ())), index + 1)
        if not self.weights.likelihood_moves_image:
            residual = residual.detach()
        image = rainy[:, channel] + residual[:, channel].float()
        codes = codes.float()
        # NaN would index outside the table; it still reaches the loss through `overshoot`.
        nll = self.likelihood(image.nan_to_num(), clean[:, channel], codes.nan_to_num())
        overshoot = functional.softshrink(codes, 1.0)
        return nll.mean() + overshoot.square().mean()


def _compute_pixel_weights(rain: Tensor, boldness: float) -> Tensor:
    """Return each pixel's squared-error weight. `1 / boldness` gives the reciprocal weights."""
    weights = 1 + (max(boldness, 1 / boldness) - 1) * _compute_streak_weights(rain)
    return weights if boldness > 1 else 1 / weights


def _compute_streak_weights(rain: Tensor) -> Tensor:
    """Return weights that are 0 off streaks, and higher on sparse (more ambiguous) streaks."""
    on_streak = (rain.mean(dim=1, keepdim=True) / FULL_WEIGHT_INTENSITY).clamp(0, 1)
    coverage = on_streak.mean(dim=(2, 3), keepdim=True)
    return on_streak * (REFERENCE_COVERAGE + COVERAGE_OFFSET) / (coverage + COVERAGE_OFFSET)


def _downsample_like(image: Tensor, reference: Tensor) -> Tensor:
    factor = image.shape[-1] // reference.shape[-1]
    return functional.avg_pool2d(image, factor) if factor > 1 else image


def _compute_crop_rmse(error: Tensor) -> Tensor:
    return (error.square().mean(dim=(1, 2, 3)) + RMSE_FLOOR**2).sqrt()
