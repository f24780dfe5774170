"""UDR-S2Former, the Sparse Sampling Transformer with Uncertainty-Driven Ranking.

docs/raindrops.md lists where it departs from the authors' release.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv, make_subpixel_conv
from edge_derain.models.prediction import Prediction
from edge_derain.models.udr.attention import SparseSamplingAttention, WindowAttention, to_windows
from edge_derain.models.udr.blocks import (
    DecoderBlock,
    Refinement,
    make_channel_attention,
    make_conv_block,
    make_transformer_block,
)
from edge_derain.models.udr.ranking import compute_constraint_matrix, compute_correlation_weights


class Scale(NamedTuple):
    """One resolution of the U-Net. Each is half the previous one."""

    width: int
    encoder_blocks: int
    decoder_blocks: int
    """They alternate between sparse sampling and local reconstruction."""
    refinement_units: int
    """If 0, the refinement stage skips this resolution."""
    encoder_block: Callable[[int], nn.Module] = make_conv_block


def _init_fan_in_normal(layer: nn.Module, fan_in: int, gain: float = 1.0) -> nn.Module:
    """Preserve the variance. PyTorch's default reduces it at each linear layer between levels."""
    nn.init.normal_(layer.get_parameter("weight"), std=gain / fan_in**0.5)
    return layer


class Heads(nn.Module):
    """Predicts a residual and uncertainty codes at `factor` times the features' resolution."""

    def __init__(self, width: int, factor: int = 1) -> None:
        super().__init__()
        self.uncertainty = make_conv(width, width, 3)
        # The codes have no final activation: an ELU's lower bound exceeds any real error, so it
        # would saturate.
        self.residual, self.codes = (
            init_near_zero(
                make_subpixel_conv(width, n, 3, factor) if factor > 1 else make_conv(width, n, 3)
            )
            for n in (3, 2)
        )
        init_near_zero(
            self.residual
        )  # twice, since these features are larger than a ReLU network's

    def forward(self, features: Tensor) -> tuple[Prediction, Tensor]:
        """Return the prediction and the uncertainty features before their ELU."""
        uncertainty = self.uncertainty(features)
        codes = self.codes(functional.elu(uncertainty))
        return Prediction(self.residual(features), codes), uncertainty


class ScaleStage(nn.Module):
    """The encoder and the decoder of one resolution."""

    def __init__(self, scale: Scale, next_width: int) -> None:
        super().__init__()
        width = scale.width
        self.encoder = nn.Sequential(
            *(scale.encoder_block(width) for _ in range(scale.encoder_blocks))
        )
        self.down = _init_fan_in_normal(
            nn.Conv2d(width, next_width, 3, 2, 1, bias=False), 9 * width
        )
        self.up = _init_fan_in_normal(
            nn.ConvTranspose2d(next_width, width, 4, 2, 1), 4 * next_width
        )
        self.fuse = nn.Sequential(
            make_channel_attention(2 * width, width // 2, nn.ReLU(), bias=False),
            # The gate's initial value is 0.5, which gain=2 compensates.
            _init_fan_in_normal(nn.Conv2d(2 * width, width, 1, bias=False), 2 * width, gain=2),
        )
        self.heads = Heads(width)
        attention_classes = SparseSamplingAttention, WindowAttention
        self.decoder = nn.ModuleList(
            DecoderBlock(width, attention_classes[index % 2](width))
            for index in range(scale.decoder_blocks)
        )

    def decode(self, below: Tensor, encoded: Tensor) -> tuple[Tensor, Prediction]:
        features = self.fuse(torch.cat([self.up(below), encoded], dim=1))
        side_output, uncertainty = self.heads(features)
        if self.decoder:
            weights = (
                compute_constraint_matrix(uncertainty),  # same ranks as after ELU, no ties
                compute_correlation_weights(to_windows(functional.elu(uncertainty))),
            )
            for index, block in enumerate(self.decoder):
                features = block(features, weights[index % 2])
        return features, side_output


class UDRS2Former(nn.Module):
    """The first of `scales` has 1 / `stride` of the input resolution. The paper's stride is 1."""

    def __init__(
        self, scales: Sequence[Scale], latent_width: int, latent_blocks: int, stride: int = 1
    ) -> None:
        super().__init__()
        width, *below = *(scale.width for scale in scales), latent_width
        kernel = 2 + stride
        stem = nn.Conv2d(3, width, kernel, stride, 1, bias=False)
        # The input's standard deviation is about 0.5, which gain=2 compensates.
        self.stem = _init_fan_in_normal(stem, 3 * kernel**2, gain=2)
        self.levels = nn.ModuleList(map(ScaleStage, scales, below, strict=True))
        self.latent = nn.Sequential(
            *(make_transformer_block(latent_width) for _ in range(latent_blocks))
        )
        self.refinements = nn.ModuleDict(
            {
                str(depth): Refinement(width, scale.width, 2**depth, scale.refinement_units)
                for depth, scale in enumerate(scales)
                if scale.refinement_units
            }
        )
        self.heads = Heads(width, stride)

    def forward(self, image: Tensor) -> Prediction:
        levels = [level for level in self.levels if isinstance(level, ScaleStage)]
        features, encoded = self.stem(image), []
        for level in levels:
            encoded.append(level.encoder(features))
            features = level.down(encoded[-1])
        features = self.latent(features)

        decoded: list[Tensor] = []
        side_outputs: list[Prediction] = []
        for level, skip in zip(levels[::-1], encoded[::-1], strict=True):
            features, side_output = level.decode(features, skip)
            decoded.insert(0, features)
            side_outputs.insert(0, side_output)
        for depth, refinement in self.refinements.items():
            features = refinement(features, encoded[int(depth)], decoded[int(depth)])
        return self.heads(features)[0]._replace(
            coarse_residuals=tuple(side_output.residual for side_output in side_outputs),
            coarse_uncertainties=tuple(side_output.uncertainty for side_output in side_outputs),
        )
