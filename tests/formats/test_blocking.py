"""The layout rewrites preserve the outputs, and select the runtimes' fast kernels."""

import numpy as np
import pytest
import torch
from helpers.tiny_networks import build_tiny_graph, run_graph, simulate_graph

from edge_derain.formats import onnx_cpu, openvino_ir, tflite
from edge_derain.formats.blocking import (
    VECTOR_LANE_COUNT,
    find_row_upsampled_outputs,
    pack_output_convolutions,
    split_depth_to_space,
)
from edge_derain.formats.table import FORMATS
from edge_derain.models.layers import make_conv_relu, make_subpixel_conv
from edge_derain.models.prediction import Prediction
from edge_derain.models.student import Level, Student
from edge_derain.models.umffnet import UMFFNet
from edge_derain.runtime.inference.backends.openvino import OpenVinoBackend
from edge_derain.runtime.inference.bundle import Model

NETWORKS = {
    "full size": lambda: UMFFNet(depth=1),
    "two levels": lambda: Student(Level(32, 1), Level(32, 1)),
    "three levels": lambda: Student(Level(32, 0), Level(32, 0), Level(32, 0, attention=True)),
}
FRAME = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)


class UpsamplingHeads(torch.nn.Module):
    """Each output is the depth-to-space of a 1x1 convolution, which OpenVINO splits by rows."""

    def __init__(self):
        super().__init__()
        self.stem = make_conv_relu(3, 32, 4, stride=4)
        self.residual, self.codes = (
            make_subpixel_conv(32, 3, 1, factor=4),
            make_subpixel_conv(32, 2, 1, factor=4),
        )

    def forward(self, image):
        features = self.stem(image)
        return Prediction(self.residual(features), self.codes(features))


def build_random_graph(network):
    torch.manual_seed(0)
    built = NETWORKS[network]()
    for parameter in built.parameters():  # output layers start near zero
        parameter.data *= 0.1 / parameter.data.abs().max()
    return build_tiny_graph("openvino-int8", built, FRAME)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("name", "writer"),
    [("openvino-int8", openvino_ir), ("onnxruntime-int8", onnx_cpu), ("tflite-int8", tflite)],
)
def test_channel_packing_does_not_change_runtime_output(network, name, writer, monkeypatch):
    graph = build_random_graph(network)
    rewritten = run_graph(name, graph, FRAME)
    monkeypatch.setattr(writer, "pack_output_convolutions", lambda graph, **_: graph)
    monkeypatch.setattr(onnx_cpu.CpuWriter, "_can_group_pixels", lambda *_: False)
    monkeypatch.setattr(onnx_cpu.CpuWriter, "_expand_gate", lambda _, gate, feature_map: gate)
    monkeypatch.setattr(onnx_cpu, "pad_channels", lambda graph, _: graph)
    np.testing.assert_array_equal(rewritten, run_graph(name, graph, FRAME))
    assert rewritten.std(axis=(0, 1)).min() > 0.5


@pytest.mark.parametrize("network", NETWORKS)
def test_pack_output_convolutions_fills_vector_without_extra_padding(network):
    graph = build_random_graph(network)
    blocked = pack_output_convolutions(graph, min_channel_count=VECTOR_LANE_COUNT)
    assert all(
        blocked.get_scale_source(node).channels >= VECTOR_LANE_COUNT
        for node in blocked.outputs.values()
    )
    smallest = FRAME[:8, :8] if network == "three levels" else FRAME[:4, :4]
    assert np.abs(simulate_graph(blocked, smallest) - simulate_graph(graph, smallest)).max() <= 1


def test_openvino_row_upsampling_does_not_change_output(monkeypatch):
    torch.manual_seed(0)
    graph = build_tiny_graph("openvino-int8", UpsamplingHeads(), FRAME)
    packed = pack_output_convolutions(graph)
    assert len(find_row_upsampled_outputs(packed)) == 2
    rewritten = run_graph("openvino-int8", graph, FRAME)
    monkeypatch.setattr(openvino_ir, "find_row_upsampled_outputs", lambda _: [])
    np.testing.assert_array_equal(rewritten, run_graph("openvino-int8", graph, FRAME))
    assert rewritten.std(axis=(0, 1)).min() > 0.5


@pytest.mark.parametrize("name", ["onnxruntime-int8", "tflite-int8"])
def test_stem_rewrites_do_not_change_output(name, monkeypatch):
    torch.manual_seed(0)
    graph = build_tiny_graph(name, UpsamplingHeads(), FRAME)
    rewritten = run_graph(name, graph, FRAME)
    monkeypatch.setattr(onnx_cpu.CpuWriter, "_can_group_pixels", lambda *_: False)
    monkeypatch.setattr(tflite._Writer, "_should_flatten_kernel", lambda *_: False)
    np.testing.assert_array_equal(rewritten, run_graph(name, graph, FRAME))


def test_split_depth_to_space_does_not_change_output():
    torch.manual_seed(0)
    graph = build_tiny_graph("onnxruntime-int8", UpsamplingHeads(), FRAME)
    split = split_depth_to_space(graph)
    assert len(split.nodes) == len(graph.nodes) + 2
    np.testing.assert_array_equal(
        *(run_graph("onnxruntime-int8", g, FRAME) for g in (split, graph))
    )


def test_openvino_uint8_reshapes_change_output_by_at_most_one_level(monkeypatch):
    """This rewrite is not bit-exact: it changes which tensors OpenVINO stores as uint8."""
    graph = build_random_graph("full size")
    assert openvino_ir._find_float_input_nodes(graph)
    rewritten = run_graph("openvino-int8", graph, FRAME)
    monkeypatch.setattr(openvino_ir, "_find_float_input_nodes", lambda _: set())
    assert np.abs(rewritten - run_graph("openvino-int8", graph, FRAME)).max() <= 1


def test_openvino_model_has_no_float_feature_map():
    contents = FORMATS["openvino-int8"].write(build_random_graph("full size"))
    backend = OpenVinoBackend(Model("", "", 1, 0, []), None, contents, 1)
    for layer in (
        backend.load_or_compile_model(*FRAME.shape[:2]).get_runtime_model().get_ordered_ops()
    ):
        if layer.get_output_element_type(0).is_real():  # biases, and one gate per channel
            assert np.prod(layer.get_output_shape(0)) <= 512, layer.get_friendly_name()
