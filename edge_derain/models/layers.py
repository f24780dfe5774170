"""Building blocks that run as INT8 kernels on TensorRT, OpenVINO, ONNX Runtime and XNNPACK."""

from torch import nn


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Return a convolution with TFLite's SAME padding. `kernel_size - stride` must be even."""
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - stride) // 2, groups=groups
    )


def make_conv_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        make_conv(in_channels, out_channels, kernel_size, stride, groups), nn.ReLU()
    )


def make_subpixel_conv(
    in_channels: int, out_channels: int, kernel_size: int, factor: int = 2
) -> nn.Sequential:
    """Return a sub-pixel convolution.

    XNNPACK has no nearest-neighbour resize, and ONNX Runtime has no INT8 transposed convolution.
    """
    return nn.Sequential(
        make_conv(in_channels, out_channels * factor**2, kernel_size), nn.PixelShuffle(factor)
    )


def init_near_zero(module: nn.Module) -> nn.Module:
    """Scale down an output layer's parameters, so that its initial output is near zero."""
    for parameter in module.parameters():
        parameter.data *= 0.02
    return module
