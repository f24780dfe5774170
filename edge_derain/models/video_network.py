"""The video network: a small U-Net that gates frame differences to estimate the rain."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv, make_conv_relu, make_subpixel_conv
from edge_derain.models.prediction import Prediction
from edge_derain.models.student import Level, Stage
from edge_derain.runtime.inference.temporal.changes import CHANGES_CHANNEL_COUNT

BLOCK_SIZE = 4  # Features are computed per block of BLOCK_SIZE x BLOCK_SIZE pixels.
WIDTH = 64
NARROW_WIDTH = 32
# Frame differences span a few intensity levels, whereas the frame spans all 256.
CHANGE_GAIN = 6.0
# The initial rain estimates, as (channel of `changes`, sign): brighter than the previous output,
# darker than it, brighter than the next frame, and brighter than both.
ESTIMATES = (0, 1), (0, -1), (2, 1), (3, 1)
INITIAL_GATE = 0.1


class VideoNetwork(nn.Module):
    """The U-Net only predicts gates. The per-pixel detail of streaks bypasses it.

    This lets a network with few channels restore the background at full resolution.
    """

    def __init__(self) -> None:
        super().__init__()
        self.frame_stem = make_conv(3, WIDTH, BLOCK_SIZE, stride=BLOCK_SIZE)
        self.change_stem = make_conv(CHANGES_CHANNEL_COUNT, WIDTH, BLOCK_SIZE, stride=BLOCK_SIZE)
        self.context = nn.Sequential(
            make_conv_relu(WIDTH, NARROW_WIDTH, 3),
            Stage([Level(NARROW_WIDTH, 0, 1), Level(WIDTH, 2)]),
            make_conv(NARROW_WIDTH, WIDTH, 1),
        )
        self.estimates = make_conv_relu(CHANGES_CHANNEL_COUNT, WIDTH, BLOCK_SIZE, stride=BLOCK_SIZE)
        self.gates = init_near_zero(make_conv_relu(WIDTH, WIDTH, 1))
        self.correction = init_near_zero(make_conv(WIDTH, WIDTH, 1))
        self.residual = init_near_zero(make_subpixel_conv(WIDTH, 3, 1, BLOCK_SIZE))
        self.codes = init_near_zero(make_subpixel_conv(WIDTH, 2, 1, BLOCK_SIZE))
        self._init_estimate_weights()

    def forward(self, frame: Tensor, changes: Tensor) -> Prediction:
        features = functional.relu(self.frame_stem(frame) + self.change_stem(changes))
        features = functional.relu(self.context(features) + features)
        rain = self.gates(features) * self.estimates(changes) + self.correction(features)
        return Prediction(self.residual(rain), self.codes(features))

    @torch.no_grad()
    def _init_estimate_weights(self) -> None:
        """Route each pixel of each estimate through its own channel, subtracted at that pixel."""
        self.change_stem.weight *= CHANGE_GAIN
        self.gates.get_parameter("0.bias").fill_(INITIAL_GATE)
        self.estimates.get_parameter("0.bias").zero_()
        gather_weight = self.estimates.get_parameter("0.weight").zero_()
        scatter_weight = self.residual.get_parameter("0.weight")
        pixel_count = BLOCK_SIZE**2
        for index, (channel, sign) in enumerate(ESTIMATES):
            channels = slice(index * pixel_count, (index + 1) * pixel_count)
            gather_weight[channels, channel] = sign * torch.eye(pixel_count).view(
                pixel_count, BLOCK_SIZE, BLOCK_SIZE
            )
            scatter_weight[:, channels, 0, 0] -= sign * torch.eye(pixel_count).repeat(3, 1)
