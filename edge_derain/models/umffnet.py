"""UMFFNet, the Uncertainty-Driven Multi-Scale Feature Fusion Network.

docs/architecture.md lists what the paper leaves open and what is chosen here.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv, make_conv_relu, make_subpixel_conv
from edge_derain.models.prediction import Prediction

WIDTHS = (32, 64, 128)  # at full, half and quarter size
HEAD_WIDTH = 8
# With a larger fraction, the network cannot detect a rain-free scene from the mean.
MAX_MIX_FRACTION, MIX_EXPONENT = 0.9, 1.5


def _mix_batch_means(means: Tensor) -> Tensor:
    """Blend each crop's channel means with those of the previous crop in the batch.

    Real rain is often visible in only part of a frame. A gate trained on unmixed means treats such
    a frame as rain-free. The fractions are deterministic, so that all gates get the same mixture.
    """
    ramp = torch.linspace(0, 1, len(means), device=means.device).to(means).view(-1, 1, 1, 1)
    return means.lerp(means.roll(1, dims=0), MAX_MIX_FRACTION * ramp**MIX_EXPONENT)


class ResidualAttentionBlock(nn.Module):
    """RAB: x + y * conv(mean(y)), where y is two convolutions of x."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(make_conv_relu(width, width, 3), make_conv(width, width, 3))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.gate = make_conv(width, width, 1)
        nn.init.ones_(self.gate.get_parameter("bias"))

    def forward(self, features: Tensor) -> Tensor:
        update = self.body(features)
        mean = self.pool(update)
        if self.training:
            mean = _mix_batch_means(mean)
        return features + update * self.gate(mean)


class SupervisedFeatureFusionBlock(nn.Module):
    """SFFB: gates the encoder's features with shallow features of the reduced rainy image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(make_conv_relu(3, width, 3), make_conv(width, width, 1))
        self.gated = make_conv(width, width, 1)
        self.direct = make_conv(width, width, 1)

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        return self.direct(features) + self.gated(features) * self.gate(image)


class MultiStageFusionBlock(nn.Module):
    """MFB: merges all three encoder stages at the size of one.

    Summing one projection per stage equals a 1x1 convolution of their concatenation, without the
    224-channel tensor.
    """

    def __init__(self, level: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            self._make_projection(source, level) for source in range(3)
        )
        self.refine = make_conv(WIDTHS[level], WIDTHS[level], 3)

    @staticmethod
    def _make_projection(source: int, level: int) -> nn.Module:
        factor = 2 ** abs(source - level)
        if source > level:
            return make_subpixel_conv(WIDTHS[source], WIDTHS[level], 1, factor)
        return make_conv(WIDTHS[source], WIDTHS[level], factor, stride=factor)

    def forward(self, *stages: Tensor) -> Tensor:
        full, half, quarter = (p(stage) for p, stage in zip(self.projections, stages, strict=True))
        return self.refine(functional.relu(full + quarter + half))


class UncertaintyHeads(nn.Module):
    """The scale and shape heads, three convolutions each, computed as grouped convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        total_width = 2 * HEAD_WIDTH
        self.features = nn.Sequential(
            make_conv_relu(width, total_width, 3),
            make_conv_relu(total_width, total_width, 3, groups=2),
        )
        self.codes = init_near_zero(make_conv(total_width, 2, 3, groups=2))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        head_features = self.features(features)
        return self.codes(head_features), head_features


class UncertaintyFeatureFusionBlock(nn.Module):
    """UFFB: refines the image's features with those of the two uncertainty heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.refine = make_conv(2 * HEAD_WIDTH, width, 1)

    def forward(self, features: Tensor, head_features: Tensor) -> Tensor:
        return features + self.refine(head_features)


class UMFFNet(nn.Module):
    """`depth` is the paper's N, the number of RABs in each of the six stacks."""

    def __init__(self, depth: int) -> None:
        super().__init__()

        def make_stack(width: int, block_count: int = depth) -> nn.Sequential:
            return nn.Sequential(*(ResidualAttentionBlock(width) for _ in range(block_count)))

        full, half, quarter = WIDTHS
        self.halve = nn.AvgPool2d(2)

        self.stem = make_conv_relu(3, full, 3)
        self.encode_full = make_stack(full)
        self.down_to_half = make_conv_relu(full, half, 2, stride=2)
        self.sffb_half = SupervisedFeatureFusionBlock(half)
        self.encode_half = make_stack(half)
        self.down_to_quarter = make_conv_relu(half, quarter, 4, stride=2)
        self.sffb_quarter = SupervisedFeatureFusionBlock(quarter)
        self.encode_quarter = make_stack(quarter)

        self.mfb_full = MultiStageFusionBlock(level=0)
        self.mfb_half = MultiStageFusionBlock(level=1)

        self.decode_quarter = make_stack(quarter)
        self.up_to_half = make_subpixel_conv(quarter, half, 3)
        self.decode_half = make_stack(half)
        self.up_to_full = make_subpixel_conv(half, full, 1)
        self.decode_full = make_stack(full)

        self.heads = UncertaintyHeads(full)
        self.uffb = UncertaintyFeatureFusionBlock(full)
        self.residual_full = init_near_zero(make_conv(full, 3, 3))
        self.residual_half = init_near_zero(make_conv(half, 3, 3))
        self.residual_quarter = init_near_zero(make_conv(quarter, 3, 3))

    def forward(self, image: Tensor) -> Prediction:
        half_image = self.halve(image)
        quarter_image = self.halve(half_image)

        full = self.encode_full(self.stem(image))
        half = self.encode_half(self.sffb_half(self.down_to_half(full), half_image))
        quarter = self.sffb_quarter(self.down_to_quarter(half), quarter_image)
        stages = full, half, self.encode_quarter(quarter)

        quarter = self.decode_quarter(stages[-1])
        half = self.decode_half(functional.relu(self.mfb_half(*stages) + self.up_to_half(quarter)))
        full = self.decode_full(functional.relu(self.mfb_full(*stages) + self.up_to_full(half)))

        uncertainty, head_features = self.heads(full)
        return Prediction(
            self.residual_full(self.uffb(full, head_features)),
            uncertainty,
            (self.residual_half(half), self.residual_quarter(quarter)),
        )
