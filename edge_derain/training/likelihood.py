"""The negative log-likelihood of 8-bit pixels under the predicted generalised Gaussian.

A clean value represents a bin one intensity level wide, open-ended at 0 and 255, so its probability
is a difference of incomplete gamma functions. In PyTorch these are slow and not differentiable in
the shape parameter, so they are tabulated once and interpolated between codes.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.uncertainty.distribution import (
    compute_alpha,
    compute_error_tail,
    decode_beta,
    decode_standard_deviation,
)

SCALE_STEP, SHAPE_STEP = 2, 8  # codes between the table's nodes
SCALE_NODE_COUNT, SHAPE_NODE_COUNT = 256 // SCALE_STEP + 1, 256 // SHAPE_STEP + 1
MAX_CODE = 255 / LEVELS_PER_UNIT - 1


@cache
def _build_nll_table() -> Tensor:
    """Return the flattened NLL table, indexed by (is open-ended, error, scale node, shape node)."""
    beta = decode_beta(np.arange(SHAPE_NODE_COUNT) * SHAPE_STEP)
    deviation = decode_standard_deviation(np.arange(SCALE_NODE_COUNT) * SCALE_STEP)[:, None]
    # one-sided
    survival_exclusive = (
        np.moveaxis(compute_error_tail(compute_alpha(deviation, beta), beta), -1, 0) / 2
    )
    survival_inclusive = np.concatenate([1 - survival_exclusive[:1], survival_exclusive[:-1]])
    probability = np.stack([survival_inclusive - survival_exclusive, survival_inclusive])
    return torch.from_numpy(-np.log(probability.clip(min=1e-300))).float().flatten()


class PixelLikelihood(nn.Module):
    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", _build_nll_table())

    def forward(self, image: Tensor, clean: Tensor, uncertainty: Tensor) -> Tensor:
        """Return the NLL in nats of each value of `clean`. Inputs are N x C x H x W in input units.

        If `image` requires a gradient, this is the expected NLL under stochastic rounding.
        """
        # A straight-through clamp, so that an out-of-range code still gets a gradient.
        codes = uncertainty + (uncertainty.clamp(-1, MAX_CODE) - uncertainty).detach()
        scale = (codes[:, :1] + 1) * (LEVELS_PER_UNIT / SCALE_STEP)
        shape = (codes[:, 1:] + 1) * (LEVELS_PER_UNIT / SHAPE_STEP)
        scale_node, shape_node = scale.detach().long(), shape.detach().long()
        scale_fraction, shape_fraction = scale - scale_node, shape - shape_node
        open_ended = (clean == -1) | (clean == MAX_CODE)

        def interpolate_nll(error: Tensor) -> Tensor:
            row = open_ended * 256 + error
            corner = (row * SCALE_NODE_COUNT + scale_node) * SHAPE_NODE_COUNT + shape_node
            lower_scale_nll, upper_scale_nll = (
                self.table.take(index).lerp(self.table.take(index + 1), shape_fraction)
                for index in (corner, corner + SHAPE_NODE_COUNT)
            )
            return lower_scale_nll.lerp(upper_scale_nll, scale_fraction)

        error = (image.clamp(-1, MAX_CODE) - clean).abs() * LEVELS_PER_UNIT
        if not image.requires_grad:
            return interpolate_nll(error.round().long())
        error_floor = error.detach().long().clamp(max=254)
        return interpolate_nll(error_floor).lerp(
            interpolate_nll(error_floor + 1), error - error_floor
        )
