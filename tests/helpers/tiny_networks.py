"""Networks of a few layers, and running them through an artifact format's real runtime."""

import numpy as np
import torch
from torch import nn

from edge_derain.formats.table import FORMATS
from edge_derain.models.layers import make_conv
from edge_derain.models.prediction import Prediction, from_bytes, to_bytes
from edge_derain.quantization.lowering import lower_network
from edge_derain.quantization.ranges import calibrate_activation_ranges
from edge_derain.quantization.simulation import FakeQuantizedNetwork
from edge_derain.runtime.inference.backends.selection import BACKENDS
from edge_derain.runtime.inference.bundle import Artifact, Model


class TinyNetwork(nn.Module):
    """`body(image, *layers)` returns eight channels, of which the outputs copy the first five."""

    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(layers)
        self.residual, self.codes = make_conv(8, 3, 1), make_conv(8, 2, 1)
        for head, rows in (self.residual, slice(0, 3)), (self.codes, slice(3, 5)):
            head.weight.data = torch.eye(8)[rows, :, None, None]
            nn.init.zeros_(head.bias)

    def forward(self, image):
        features = self.body(image, *self.layers)
        return Prediction(self.residual(features), self.codes(features))


def build_tiny_graph(format_name, network, frame):
    """Return the graph that format `name` is written from, with ranges that fit `frame`."""
    graph = lower_network(network)
    if FORMATS[format_name].precision != "int8":
        return graph
    return FakeQuantizedNetwork(
        calibrate_activation_ranges(graph, [[from_bytes(torch.tensor(frame[None]))]])
    ).to_graph()


@torch.no_grad()
def simulate_graph(graph, frame):
    """Return both simulated outputs as an artifact's bytes, concatenated along the channel axis."""
    prediction = FakeQuantizedNetwork(graph)(from_bytes(torch.tensor(frame[None])))
    residual = prediction.residual + graph.residual_offset / 128
    return to_bytes(torch.cat([residual, prediction.uncertainty], dim=1))[0].numpy().astype(int)


def run_graph(format_name, graph, frame):
    artifact_format = FORMATS[format_name]
    artifact = Artifact(
        format_name,
        artifact_format.precision,
        artifact_format.files,
        artifact_format.backends,
        128,
        "",
        {},
    )
    backend = BACKENDS[artifact_format.workstation_backend](
        Model("", "", 1, 0, []), artifact, artifact_format.write(graph), threads=1
    )
    return np.dstack([*backend.run({"frame": frame}).values()]).astype(int)
