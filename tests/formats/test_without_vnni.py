"""Processors without VNNI saturate sums of byte products. The weight range must prevent that."""

import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers.tiny_networks import TinyNetwork, build_tiny_graph, simulate_graph
from torch import nn

from edge_derain.formats.table import FORMATS
from edge_derain.models.layers import make_conv

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="concerns x86 only")

WITHOUT_VNNI = {
    "openvino-int8": ["env", "ONEDNN_MAX_CPU_ISA=AVX2"],
    "onnxruntime-int8": ["qemu-x86_64-static", "-cpu", "Haswell"],  # it has no such switch
}
INFERENCE_SCRIPT = """
import sys, pathlib, numpy
from edge_derain.runtime.inference.backends.selection import BACKENDS
from edge_derain.runtime.inference.bundle import Artifact, Model

for directory in map(pathlib.Path, sys.argv[2:]):
    contents = [path.read_bytes() for path in sorted(directory.iterdir())]
    artifact = Artifact("", "int8", [], sys.argv[1:2], 128, "", {})
    backend = BACKENDS[sys.argv[1]](Model("", "", 1, 0, []), artifact, contents, 1)
    print(backend.run({"frame": numpy.full((8, 8, 3), 255, numpy.uint8)})["residual"][4, 4, 0])
"""


def with_doubled_codes(graph, name):
    """Return an equivalent graph, with one layer's weights using the whole INT8 range."""
    node = graph[name]
    return graph.with_node(
        replace(node, weight=node.weight * 2, weight_scale=node.weight_scale / 2)
    )


@pytest.mark.parametrize("name", WITHOUT_VNNI)
def test_int8_convolution_does_not_saturate_without_vnni(name, tmp_path):
    prefix = WITHOUT_VNNI[name]
    if not shutil.which(prefix[0]):
        pytest.skip("needs qemu-user-static")
    layers = nn.Sequential(make_conv(3, 32, 1), make_conv(32, 8, 3))
    for layer in layers:
        nn.init.constant_(layer.weight, 0.9 / layer.weight[0].numel())
        nn.init.zeros_(layer.bias)
    white = np.full((8, 8, 3), 255, np.uint8)
    graph = build_tiny_graph(name, TinyNetwork(lambda x, sequential: sequential(x), layers), white)

    directories = tmp_path / "actual", tmp_path / "control"
    for directory, variant in zip(
        directories, (graph, with_doubled_codes(graph, "layers_0_1")), strict=True
    ):
        directory.mkdir()
        for index, content in enumerate(FORMATS[name].write(variant)):
            (directory / str(index)).write_bytes(content)
    command = [
        *prefix,
        sys.executable,
        "-c",
        INFERENCE_SCRIPT,
        FORMATS[name].workstation_backend,
        *directories,
    ]
    actual, control = map(int, subprocess.check_output(command, timeout=300).split())

    expected = simulate_graph(graph, white)[4, 4, 0]
    assert abs(actual - expected) <= 1
    assert abs(control - expected) > 20, "the control shows that VNNI was disabled"
