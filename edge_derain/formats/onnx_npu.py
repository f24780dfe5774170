"""ONNX for the compilers of NPU vendors: static NCHW, with Q/DQ on every tensor and no casts."""

import cv2
import numpy as np

from edge_derain.formats.blocking import split_depth_to_space
from edge_derain.formats.onnx_builder import serialize_model
from edge_derain.formats.onnx_qdq import QdqWriter
from edge_derain.formats.options import WriteOptions
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.quantization.graph import Graph
from edge_derain.runtime.inference.bundle import FRAME, RESIDUAL, UNCERTAINTY
from edge_derain.runtime.inference.tiling import Network, Tensors


def write_npu_int8(graph: Graph, options: WriteOptions) -> bytes:
    """Return a model of `options.size`, whose float tensors are `(byte - 128) / 128`."""
    assert options.size
    width, height = options.size
    writer = _NpuWriter(split_depth_to_space(graph))
    inputs = {
        name: writer.add_input(name, writer.float_type, (1, node.channels, height, width))
        for name, node in graph.inputs.items()
    }
    for name, tensor in writer.add_network(inputs).items():
        shape = 1, graph.outputs[name].channels, height, width
        writer.mark_output(name, tensor, writer.float_type, shape)
    return serialize_model(writer.build_model(), options.metadata)


def derain_with_npu_model(
    network: Network, inputs: Tensors, residual_zero: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image and the codes for uint8 `inputs`. `network` has this format's tensors."""
    outputs = network({name: _encode_tensor(values) for name, values in inputs.items()})
    residual, codes = (_decode_tensor(outputs[name]) for name in (RESIDUAL, UNCERTAINTY))
    return cv2.addWeighted(inputs[FRAME], 1, residual, 1, -residual_zero), codes


def _encode_tensor(values: np.ndarray) -> np.ndarray:
    return values.transpose(2, 0, 1)[None].astype(np.float32, order="C") / LEVELS_PER_UNIT - 1


def _decode_tensor(tensor: np.ndarray) -> np.ndarray:
    levels = np.rint((tensor[0].transpose(1, 2, 0) + 1) * LEVELS_PER_UNIT)
    return levels.clip(0, 255).astype(np.uint8, order="C")


class _NpuWriter(QdqWriter):
    # Rockchip's toolkit multiplies a scale by 128 / 127 if its zero point is 0, which moves every
    # value off its trained grid. This keeps the grid, and only shifts its range up by one step.
    zero_point = -1

    def add_input_conversion(self, levels: str) -> str:
        return levels

    def add_output_conversion(self, tensor: str) -> str:
        return tensor
