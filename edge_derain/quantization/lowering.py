"""Lowering of a PyTorch network to a float deployment graph, by symbolic tracing."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from torch import fx, nn
from torch.nn import functional

from edge_derain.models.architectures import IMAGE_INPUTS
from edge_derain.quantization.graph import Graph, Node, Op
from edge_derain.runtime.errors import DerainError


def lower_network(network: nn.Module, inputs: Mapping[str, int] = IMAGE_INPUTS) -> Graph:
    """Return a graph equivalent to `network`, without the outputs used only in training.

    `inputs` maps the name of each argument of the network to its channel count, in order.
    """
    traced = fx.symbolic_trace(network.eval())
    output = traced.graph.output_node()
    prediction: Any = output.args[0]
    residual, uncertainty = prediction.args[:2]
    output.args = ((residual, uncertainty),)
    traced.graph.eliminate_dead_code()

    lowering = _Lowering()
    arguments = traced.graph.find_nodes(op="placeholder")
    if len(arguments) != len(inputs):
        raise DerainError(
            f"The network takes {len(arguments)} inputs, but its architecture names {len(inputs)}."
        )
    for argument, (name, channels) in zip(arguments, inputs.items(), strict=True):
        lowering.add(argument, Node(name, Op.INPUT, (), channels))
    for call in traced.graph.nodes:
        if call is not output and call not in arguments:
            is_module = call.op == "call_module"
            target = traced.get_submodule(call.target) if is_module else call.target
            lowering.add(call, lowering.lower_call(call, target))
    names = lowering.names
    return Graph(tuple(lowering.nodes.values()), names[residual], names[uncertainty])


class _Lowering:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.names: dict[fx.Node, str] = {}

    def add(self, call: fx.Node, node: Node) -> None:
        self.nodes[node.name] = node
        self.names[call] = node.name

    def lower_call(self, call: fx.Node, target: Any) -> Node:
        inputs = tuple(self.names[a] for a in call.args if isinstance(a, fx.Node))
        first_input = self.nodes[inputs[0]]
        is_only_consumer = len(call.all_input_nodes[0].users) == 1

        if isinstance(target, nn.Conv2d) and _is_supported_conv(target):
            assert target.bias is not None
            weight = _to_dense_weight(target.weight.detach().numpy(), target.groups)
            return _make_conv_node(
                call.name, inputs, weight, target.bias.detach().numpy(), target.stride[0]
            )
        if isinstance(target, nn.AvgPool2d) and target.kernel_size == target.stride == 2:
            # XNNPACK has no INT8 average pooling.
            weight = np.eye(first_input.channels)[:, :, None, None] * np.full((2, 2), 0.25)
            return _make_conv_node(
                call.name, inputs, weight, np.zeros(first_input.channels), stride=2
            )
        if isinstance(target, nn.AdaptiveAvgPool2d) and target.output_size == 1:
            return Node(call.name, Op.MEAN, inputs, first_input.channels)
        if target in (operator.add, operator.mul) and len(inputs) == 2:
            op = Op.ADD if target is operator.add else Op.MUL
            return Node(call.name, op, inputs, first_input.channels)
        is_relu = isinstance(target, nn.ReLU) or target is functional.relu
        if is_relu and is_only_consumer and first_input.op in (Op.CONV, Op.ADD):
            return replace(first_input, relu=True)
        if isinstance(target, nn.PixelShuffle) and is_only_consumer and first_input.op is Op.CONV:
            block_size = target.upscale_factor
            self.nodes[first_input.name] = _reorder_filters_for_dcr(first_input, block_size)
            return Node(
                call.name,
                Op.DEPTH_TO_SPACE,
                inputs,
                first_input.channels // block_size**2,
                block_size,
            )
        raise DerainError(f"The layer {call.name} ({target}) has no INT8 form on every target.")


def _is_supported_conv(conv: nn.Conv2d) -> bool:
    kernel, stride = conv.kernel_size[0], conv.stride[0]
    return (
        conv.kernel_size == (kernel, kernel)
        and conv.stride == (stride, stride)
        and conv.padding == ((kernel - stride) / 2,) * 2
        and conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
        and conv.bias is not None
    )


def _make_conv_node(
    name: str, inputs: tuple[str, ...], weight: np.ndarray, bias: np.ndarray, stride: int
) -> Node:
    weight, bias = weight.astype(np.float32, order="C"), bias.astype(np.float32)
    return Node(name, Op.CONV, inputs, len(weight), stride, weight=weight, bias=bias)


def _to_dense_weight(weight: np.ndarray, groups: int) -> np.ndarray:
    """Return a block-diagonal weight. It is faster: small groups underuse INT8 kernels."""
    blocks = np.split(weight.reshape(len(weight), -1), groups)
    return block_diag(*blocks).reshape(len(weight), -1, *weight.shape[2:])


def _reorder_filters_for_dcr(conv: Node, block_size: int) -> Node:
    """Reorder filters from PixelShuffle's (depth, row, column) to (row, column, depth)."""
    assert conv.weight is not None and conv.bias is not None
    order = np.arange(conv.channels).reshape(-1, block_size**2).T.ravel()
    return replace(conv, weight=conv.weight[order], bias=conv.bias[order])
