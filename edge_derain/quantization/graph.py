"""The deployment graph: five operators that every target runs in INT8.

Tensors are described as N x C x H x W. Activations are symmetric per-tensor INT8, the one form that
TensorRT takes, and filters are symmetric per output channel.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

# Without VNNI, x86 adds pairs of u8 x s8 products with 16-bit saturation. 2 * 255 * 63 fits.
MAX_QUANTIZED_WEIGHT = 63


class Op(StrEnum):
    INPUT = "input"
    CONV = "conv"
    ADD = "add"
    MUL = "mul"
    """The second input may be N x C x 1 x 1."""
    MEAN = "mean"
    """The mean over height and width. Both axes are kept with size 1."""
    DEPTH_TO_SPACE = "depth_to_space"
    """Channels are in (row, column, depth) order, as in TFLite and ONNX's DCR mode."""


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    channels: int
    stride: int = 1
    """A convolution's stride, or the block size of depth-to-space."""
    relu: bool = False
    scale: float | None = None
    """The quantization scale of the output. None in a float graph."""
    weight: np.ndarray | None = field(default=None, repr=False)
    """O x I x K x K: int8 in a quantized graph, float32 in a float one."""
    weight_scale: np.ndarray | None = field(default=None, repr=False)
    bias: np.ndarray | None = field(default=None, repr=False)

    @property
    def kernel(self) -> int:
        assert self.weight is not None
        return self.weight.shape[-1]

    @property
    def padding(self) -> int:
        return (self.kernel - self.stride) // 2

    def dequantize_weight(self) -> np.ndarray:
        assert self.weight is not None
        if self.weight_scale is None:
            return self.weight
        return self.weight * self.weight_scale[:, None, None, None]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    """In execution order, the inputs first."""
    residual: str
    uncertainty: str
    residual_offset: int = 0
    """Intensity levels added to the residual, so that its range fits in 8 bits."""

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    @property
    def inputs(self) -> dict[str, Node]:
        """An artifact's inputs by name, in the order of the network's arguments."""
        return {node.name: node for node in self.nodes if node.op is Op.INPUT}

    @property
    def layers(self) -> list[Node]:
        """Every node but the inputs, in execution order."""
        return [node for node in self.nodes if node.op is not Op.INPUT]

    @property
    def outputs(self) -> dict[str, Node]:
        """The nodes that produce an artifact's outputs, by output name."""
        return {"residual": self[self.residual], "uncertainty": self[self.uncertainty]}

    @property
    def residual_zero(self) -> int:
        """The zero point of the uint8 residual output, which leaves a pixel unchanged."""
        return 128 + self.residual_offset

    def with_node(self, replacement: Node) -> Graph:
        """Return a copy in which `replacement` replaces the node of the same name."""
        nodes = tuple(replacement if node.name == replacement.name else node for node in self.nodes)
        return replace(self, nodes=nodes)

    def with_float_activations(self) -> Graph:
        """Return a copy without activation quantization: the reference for quantization noise."""
        return replace(self, nodes=tuple(replace(node, scale=None) for node in self.nodes))

    def get_consumers(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if node.name in other.inputs]

    def get_scale_source(self, node: Node) -> Node:
        """Return the node that determines the scale of `node`. Depth-to-space keeps its input's."""
        return self.get_scale_source(self[node.inputs[0]]) if node.op is Op.DEPTH_TO_SPACE else node

    def compute_bias_scale(self, conv: Node) -> np.ndarray:
        assert conv.weight_scale is not None
        return conv.weight_scale * np.float32(self[conv.inputs[0]].scale)

    def quantize_bias(self, conv: Node) -> np.ndarray:
        assert conv.bias is not None
        return np.round(conv.bias / self.compute_bias_scale(conv)).astype(np.int32)
