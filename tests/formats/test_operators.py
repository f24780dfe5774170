"""Every operator in every format, on its real runtime, against the simulation."""

import numpy as np
import pytest
import torch
from helpers.tiny_networks import TinyNetwork, build_tiny_graph, run_graph, simulate_graph
from torch import nn
from torch.nn.functional import relu

from edge_derain.formats.table import FORMATS
from edge_derain.models.layers import make_conv, make_conv_relu, make_subpixel_conv
from edge_derain.quantization.graph import Op
from edge_derain.quantization.lowering import lower_network
from edge_derain.quantization.ranges import with_residual_offset


def build_sequential(*layers):
    return TinyNetwork(lambda x, layer: layer(x), nn.Sequential(*layers))


def build_two_branches(body):
    return TinyNetwork(lambda x, a, b: body(a(x), b(x)), make_conv(3, 8, 3), make_conv(3, 8, 1))


def apply_attention(x, features, pool, gate):
    y = features(x)
    return y * gate(pool(y))


NETWORKS = {
    "1x1": lambda: build_sequential(make_conv(3, 8, 1)),
    "3x3": lambda: build_sequential(make_conv(3, 8, 3)),
    "3x3 with ReLU": lambda: build_sequential(make_conv_relu(3, 8, 3)),
    "grouped": lambda: build_sequential(make_conv(3, 8, 1), make_conv(8, 8, 3, groups=2)),
    "2x2 stride 2": lambda: build_sequential(
        make_conv(3, 8, 2, stride=2), make_subpixel_conv(8, 8, 1)
    ),
    "4x4 stride 2": lambda: build_sequential(
        make_conv(3, 8, 4, stride=2), make_subpixel_conv(8, 8, 1)
    ),
    "depth to space by 4": lambda: build_sequential(
        make_conv(3, 8, 4, stride=4), make_subpixel_conv(8, 8, 1, factor=4)
    ),
    "average pooling": lambda: build_sequential(nn.AvgPool2d(2), make_subpixel_conv(3, 8, 1)),
    "add": lambda: build_two_branches(lambda a, b: a + b),
    "add with ReLU": lambda: build_two_branches(lambda a, b: relu(a + b)),
    "multiply": lambda: build_two_branches(lambda a, b: a * b),
    "mean and broadcast": lambda: TinyNetwork(
        apply_attention, make_conv_relu(3, 8, 3), nn.AdaptiveAvgPool2d(1), make_conv(8, 8, 1)
    ),
}


def test_networks_cover_every_operator():
    assert {node.op for build in NETWORKS.values() for node in lower_network(build()).nodes} == set(
        Op
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("network", NETWORKS)
def test_operator_matches_simulation(name, network):
    torch.manual_seed(0)
    frame = np.random.default_rng(0).integers(256, size=(24, 36, 3), dtype=np.uint8)
    graph = build_tiny_graph(name, NETWORKS[network](), frame)
    expected = simulate_graph(graph, frame)
    difference = np.abs(run_graph(name, graph, frame) - expected)
    assert expected.std(axis=(0, 1)).max() > 4
    # Ties round either way, x86 does not saturate after a ReLU, and a fused sum is rounded once.
    fused = network.startswith("add") and name in ("tensorrt-int8", "openvino-int8")
    assert np.quantile(difference, 0.995) <= 2
    assert difference.mean() < (0.5 if fused else 0.15)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kernel", [2, 4])
def test_depth_to_space_preserves_impulse_position_and_channel(name, kernel):
    """Space-to-depth and back is the identity only if the runtime's orders are PyTorch's."""
    down, up = make_conv(3, 12, kernel, stride=2), make_subpixel_conv(12, 8, 1)
    identity_filters = torch.eye(12).reshape(12, 3, 2, 2)
    down.weight.data = nn.functional.pad(identity_filters, [kernel // 2 - 1] * 4)
    up[0].weight.data = torch.eye(12).repeat(3, 1)[:32, :, None, None]
    for layer in down, up[0]:
        nn.init.zeros_(layer.bias)

    frame = np.full((12, 20, 3), 128, np.uint8)
    for index, position in enumerate([(0, 0, 0), (0, 19, 1), (11, 0, 2), (5, 7, 0), (6, 13, 1)]):
        frame[position] = 255 - 20 * index
    graph = with_residual_offset(build_tiny_graph(name, build_sequential(down, up), frame), 0)
    actual = run_graph(name, graph, frame)
    np.testing.assert_array_equal(actual, np.dstack([frame, frame[..., :2]]))
