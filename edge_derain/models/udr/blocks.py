"""The blocks of UDR-S2Former. Features are N x C x H x W throughout."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv
from edge_derain.models.udr.attention import GlobalAttention

EPSILON = 1e-5


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class Gate(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features * super().forward(features).sigmoid()


def make_channel_attention(
    width: int, hidden_width: int, activation: nn.Module, *, bias: bool
) -> Gate:
    down, up = (
        nn.Conv2d(width, hidden_width, 1, bias=bias),
        nn.Conv2d(hidden_width, width, 1, bias=bias),
    )
    return Gate(nn.AdaptiveAvgPool2d(1), down, activation, up)


class PixelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each pixel."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class DeviationNorm(nn.Module):
    """Divides each pixel by the standard deviation of its channels, without centring them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        # Tensor.var is several times slower on a CPU.
        variance = (
            (features - features.mean(dim=1, keepdim=True)).square().mean(dim=1, keepdim=True)
        )
        return features * (variance + EPSILON).rsqrt() * self.gain.to(features.dtype)


def make_conv_block(width: int) -> Residual:
    expanded = 2 * width
    return Residual(
        make_conv(width, expanded, 1),
        make_conv(expanded, expanded, 3, groups=expanded),
        DeviationNorm(expanded),
        nn.GELU(),
        make_conv(expanded, expanded, 3, groups=expanded),
        make_channel_attention(expanded, width // 2, nn.LeakyReLU(), bias=True),
        init_near_zero(make_conv(expanded, width, 1)),
    )


def make_residual_unit(width: int) -> Residual:
    attention = make_channel_attention(width, width // 4, nn.ReLU(), bias=True)
    return Residual(make_conv(width, width, 3), nn.GELU(), make_conv(width, width, 3), attention)


class MultiScaleFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        expanded = 2 * width
        self.widen = make_conv(width, expanded, 1)
        self.near, self.far = (
            make_conv(expanded, expanded, kernel, groups=expanded) for kernel in (3, 5)
        )
        self.narrow = init_near_zero(make_conv(width, width, 1))

    def forward(self, features: Tensor) -> Tensor:
        expanded = self.widen(features)
        first, second = (expanded + self.near(expanded) + self.far(expanded)).chunk(2, dim=1)
        return self.narrow(first * second)


def make_transformer_block(width: int) -> nn.Sequential:
    return nn.Sequential(
        Residual(PixelNorm(width), GlobalAttention(width)),
        Residual(PixelNorm(width), MultiScaleFeedForward(width)),
    )


class DecoderBlock(nn.Module):
    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = PixelNorm(width), attention
        self.mlp = Residual(
            PixelNorm(width),
            make_conv(width, 4 * width, 1),
            nn.GELU(),
            init_near_zero(make_conv(4 * width, width, 1)),
        )

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        return self.mlp(features + self.attention(self.norm(features), weights))


class Refinement(nn.Module):
    """One refinement step: add a level's gated encoder and decoder features, then convolve."""

    def __init__(self, width: int, level_width: int, factor: int, unit_count: int) -> None:
        super().__init__()
        self.factor = factor
        self.encoded, self.decoded = (
            nn.Conv2d(level_width, width, 1, bias=False) if factor > 1 else nn.Identity()
            for _ in range(2)
        )
        self.gates = nn.Sequential(*self._make_gates(width), *self._make_gates(width))
        self.units = Residual(
            *(make_residual_unit(width) for _ in range(unit_count)),
            init_near_zero(nn.Conv2d(width, width, 3, 1, 1, bias=False)),
        )

    @staticmethod
    def _make_gates(width: int) -> tuple[Gate, Gate]:
        hidden_width = width // 16
        spatial = Gate(make_conv(width, hidden_width, 1), nn.ReLU(), make_conv(hidden_width, 1, 1))
        return make_channel_attention(width, hidden_width, nn.ReLU(), bias=False), spatial

    def forward(self, features: Tensor, encoded: Tensor, decoded: Tensor) -> Tensor:
        # The paper upsamples first. Both operations are linear, so this order is equivalent and
        # cheaper.
        level = self.encoded(encoded) + self.decoded(decoded)
        if self.factor > 1:
            level = functional.interpolate(level, scale_factor=self.factor, mode="bilinear")
        return self.units(features + self.gates(level))
