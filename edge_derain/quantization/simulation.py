"""The deployment graph as a trainable PyTorch network with fake quantization."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.architectures import to_channels_last
from edge_derain.models.prediction import LEVELS_PER_UNIT, Prediction
from edge_derain.quantization.graph import MAX_QUANTIZED_WEIGHT, Graph, Node, Op

BYTE_SCALE = 1 / LEVELS_PER_UNIT
# Each scale is stored as log(scale) / SCALE_LR_MULTIPLIER, which multiplies its effective learning
# rate. Without it, QAT would change a scale by only a few percent.
SCALE_LR_MULTIPLIER = 8.0
# Keeps the INT32 bias of a filter with near-zero weights in range.
MIN_RELATIVE_FILTER_SCALE = 1e-3


class _LsqFakeQuantize(torch.autograd.Function):
    """Rounding with the gradients of Learned Step Size Quantization (Esser et al., 2020)."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: Tensor, min_code: int) -> Tensor:
        scaled = values / scale
        codes = scaled.round().clamp_(min_code, 127)
        context.save_for_backward(scaled, codes)
        context.min_code = min_code
        return codes * scale

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        scaled, codes = context.saved_tensors
        input_gradient = torch.ops.aten.hardtanh_backward(gradient, scaled, context.min_code, 127)
        return (
            input_gradient,
            (gradient * codes).addcmul_(input_gradient, scaled, value=-1).sum(),
            None,
        )


def _round_straight_through(values: Tensor) -> Tensor:
    return values + (values.round() - values).detach()


class _FakeQuantizedConv(nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.stride, self.padding = node.stride, node.padding
        self.weight = nn.Parameter(torch.tensor(node.dequantize_weight()))
        self.bias = nn.Parameter(torch.tensor(node.bias))

    def quantize_parameters(self, input_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the integer weights, each filter's scale, and the fake-quantized INT32 bias."""
        absmax = self.weight.detach().abs().amax(dim=(1, 2, 3))
        scale = absmax.clamp(min=(absmax.max() * MIN_RELATIVE_FILTER_SCALE).clamp(min=1e-5))
        scale = scale / MAX_QUANTIZED_WEIGHT
        bias_scale = scale * input_scale.detach()
        bias = _round_straight_through(self.bias / bias_scale) * bias_scale
        return _round_straight_through(self.weight / scale[:, None, None, None]), scale, bias

    def forward(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if input_scale is not None:
            codes, scale, bias = self.quantize_parameters(input_scale)
            weight = codes * scale[:, None, None, None]
        return functional.conv2d(values, weight, bias, self.stride, self.padding).float()


class FakeQuantizedNetwork(nn.Module):
    """Nodes with a scale are quantized; a graph without scales runs in float."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.convs = nn.ModuleDict(
            {n.name: _FakeQuantizedConv(n) for n in graph.nodes if n.op is Op.CONV}
        )
        io_names = get_io_node_names(graph)
        self.log_scales = nn.ParameterDict(
            {
                node.name: torch.tensor(math.log(node.scale) / SCALE_LR_MULTIPLIER)
                for node in graph.nodes
                if node.scale and node.name not in io_names and node.op is not Op.DEPTH_TO_SPACE
            }
        )
        self._last_consumer = {name: node for node in graph.nodes for name in node.inputs}
        to_channels_last(self)

    def forward(self, *inputs: Tensor) -> Prediction:
        graph = self.graph
        outputs = {
            node.name: values
            for node, values in self.iter_activations(*inputs)
            if node.name in (graph.residual, graph.uncertainty)
        }
        residual = outputs[graph.residual] - graph.residual_offset * BYTE_SCALE
        return Prediction(residual, outputs[graph.uncertainty])

    def iter_activations(self, *inputs: Tensor) -> Iterator[tuple[Node, Tensor]]:
        """Yield every node with its output, in execution order."""
        live = dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            if node.op is not Op.INPUT:
                live[node.name] = self._run_node(node, [live[name] for name in node.inputs])
            yield node, live[node.name]
            for name in set(node.inputs):
                if self._last_consumer[name] is node:
                    del live[name]

    @torch.no_grad()
    def to_graph(self) -> Graph:
        """Return the quantized graph with the current weights and scales."""

        def freeze_node(node: Node) -> Node:
            scale = self._get_scale(node)
            assert scale is not None
            node = replace(node, scale=scale.item())
            if node.op is not Op.CONV:
                return node
            conv: Any = self.convs[node.name]
            parameters = conv.quantize_parameters(self._get_scale(self.graph[node.inputs[0]]))
            codes, weight_scale, bias = (t.contiguous().cpu().numpy() for t in parameters)
            return replace(node, weight=codes.astype("int8"), weight_scale=weight_scale, bias=bias)

        return replace(self.graph, nodes=tuple(map(freeze_node, self.graph.nodes)))

    def _run_node(self, node: Node, inputs: list[Tensor]) -> Tensor:
        match node.op:
            case Op.DEPTH_TO_SPACE:
                return _apply_depth_to_space(inputs[0], node.stride)
            case Op.CONV:
                values = self.convs[node.name](
                    inputs[0], self._get_scale(self.graph[node.inputs[0]])
                )
            case Op.ADD:
                values = inputs[0] + inputs[1]
            case Op.MUL:
                values = inputs[0] * inputs[1]
            case Op.MEAN:
                values = functional.adaptive_avg_pool2d(inputs[0], 1)
        if (scale := self._get_scale(node)) is None:
            return values.relu() if node.relu else values
        min_code = 0 if node.relu else -128
        if torch.is_grad_enabled():
            return _LsqFakeQuantize.apply(values, scale, min_code)
        # In place, because the activations of whole frames are large.
        return values.div_(scale).round_().clamp_(min_code, 127).mul_(scale)

    def _get_scale(self, node: Node) -> Tensor | None:
        source = self.graph.get_scale_source(node)
        if source.name in self.log_scales:
            return (self.log_scales[source.name] * SCALE_LR_MULTIPLIER).exp()
        return torch.tensor(source.scale) if source.scale else None


def get_io_node_names(graph: Graph) -> set[str]:
    """Return the nodes that are an artifact's uint8 inputs and outputs. Their scale is fixed."""
    return {*graph.inputs, *(graph.get_scale_source(n).name for n in graph.outputs.values())}


def _apply_depth_to_space(values: Tensor, block_size: int) -> Tensor:
    batch, _, height, width = values.shape
    cells = values.permute(0, 2, 3, 1).reshape(batch, height, width, block_size, -1).transpose(2, 3)
    return cells.reshape(batch, height * block_size, width * block_size, -1).permute(0, 3, 1, 2)
