"""The distilled models' architecture: a residual U-Net with no full-resolution features."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv, make_conv_relu, make_subpixel_conv
from edge_derain.models.prediction import Prediction
from edge_derain.models.umffnet import ResidualAttentionBlock


class Level(NamedTuple):
    """One resolution of the U-Net. The first is half the input's, and each next one halves it."""

    width: int
    blocks_down: int
    blocks_up: int = 0
    attention: bool = False
    """Inserts a RAB before the blocks. Its global average pooling captures the rain direction."""


class ResidualBlock(nn.Module):
    """TensorRT and OpenVINO fuse convolution, sum and ReLU in this order into one INT8 kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(make_conv_relu(width, width, 3), make_conv(width, width, 3))

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.body(features) + features)


def _make_blocks(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(width) for _ in range(count)))


class Stage(nn.Module):
    """A level of the U-Net together with all the levels below it."""

    def __init__(self, levels: Sequence[Level]) -> None:
        super().__init__()
        level, *lower_levels = levels
        self.encode = _make_blocks(level.width, level.blocks_down)
        if level.attention:
            self.encode.insert(0, ResidualAttentionBlock(level.width))
        self.below = None
        if lower_levels:
            self.below = nn.Sequential(
                make_conv_relu(level.width, lower_levels[0].width, 2, stride=2),
                Stage(lower_levels),
                make_subpixel_conv(lower_levels[0].width, level.width, 1),
            )
        self.decode = _make_blocks(level.width, level.blocks_up)

    def forward(self, features: Tensor) -> Tensor:
        features = self.encode(features)
        if self.below is not None:
            features = functional.relu(features + self.below(features))
        return self.decode(features)


class Student(nn.Module):
    def __init__(self, *levels: Level) -> None:
        super().__init__()
        width = levels[0].width
        self.stem = make_conv_relu(3, width, 4, stride=2)
        self.stages = Stage(levels)
        self.residual = init_near_zero(make_subpixel_conv(width, 3, 3))
        self.codes = init_near_zero(make_subpixel_conv(width, 2, 3))

    def forward(self, image: Tensor) -> Prediction:
        features = self.stages(self.stem(image))
        return Prediction(self.residual(features), self.codes(features))
