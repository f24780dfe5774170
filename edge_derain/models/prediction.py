"""The inputs and outputs of every network, and their conversion to and from 8-bit pixels."""

from typing import NamedTuple

import torch
from torch import Tensor

# Inputs are (pixel - 128) / 128, which a symmetric INT8 tensor represents exactly.
LEVELS_PER_UNIT = 128


class Prediction(NamedTuple):
    residual: Tensor
    """N x 3 x H x W, in input units. The derained image is the input plus this."""
    uncertainty: Tensor
    """N x 2 x H x W: the scale and the shape code, in input units."""
    coarse_residuals: tuple[Tensor, ...] = ()
    """Residuals at reduced sizes. Only the losses use them."""
    coarse_uncertainties: tuple[Tensor, ...] = ()
    """The uncertainty codes for each of `coarse_residuals`, if the network predicts them."""


def from_bytes(frames: Tensor) -> Tensor:
    """Convert uint8 N x H x W x C to channels-last float N x C x H x W in input units."""
    return frames.permute(0, 3, 1, 2).float() / LEVELS_PER_UNIT - 1


def to_bytes(values: Tensor) -> Tensor:
    """Invert `from_bytes`, with rounding and saturation."""
    levels = ((values.float() + 1) * LEVELS_PER_UNIT).round().clamp(0, 255)
    return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
