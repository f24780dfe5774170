"""Finding the layers where the quantized graph deviates most from the float one."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import capture_network_inputs
from edge_derain.formats.artifacts import build_graph
from edge_derain.models.architectures import get_architecture
from edge_derain.models.prediction import from_bytes
from edge_derain.quantization.graph import Op
from edge_derain.quantization.simulation import FakeQuantizedNetwork
from edge_derain.runtime.checks.probe import NamedPair

MAX_LISTED_LAYER_COUNT = 8
MAX_CROP_SIDE = 192


@dataclass(frozen=True)
class LayerSensitivity:
    name: str
    operator: str
    error: float
    """The RMS difference from the float layer's output, divided by that output's RMS."""
    added_error: float
    """`error` minus the largest `error` among the layer's inputs."""
    clipped: float
    """The fraction of its outputs at either bound of the INT8 range."""


@torch.no_grad()
def rank_layers_by_error(
    checkpoint: Checkpoint, pairs: Iterable[NamedPair]
) -> list[LayerSensitivity]:
    """List the layers that add the most error, simulated on a corner of each rainy image.

    Intentional weight changes from quantization-aware training also count as error.
    """
    quantized, reference = (
        FakeQuantizedNetwork(build_graph(precision, checkpoint)) for precision in ("int8", "fp16")
    )
    architecture = get_architecture(checkpoint.architecture)
    sums = {node.name: np.zeros(4) for node in quantized.graph.nodes}
    for pair in pairs:
        named_inputs = capture_network_inputs(checkpoint, pair)
        inputs = [
            _crop_corner(named_inputs[name], architecture.size_multiple)
            for name in architecture.inputs
        ]
        reference_activations = {
            node.name: values for node, values in reference.iter_activations(*inputs)
        }
        for node, values in quantized.iter_activations(*inputs):
            assert node.scale is not None
            expected = reference_activations.get(node.name, values)
            clipped = (values / node.scale + 0.5).abs() > 127
            sums[node.name] += [
                float((values - expected).square().sum()),
                float(expected.square().sum()),
                int(clipped.sum()),
                values.numel(),
            ]

    errors = {name: float(np.sqrt(total[0] / max(total[1], 1e-12))) for name, total in sums.items()}
    losses = [
        LayerSensitivity(
            node.name,
            str(node.op),
            errors[node.name],
            errors[node.name] - max(errors[name] for name in node.inputs),
            float(sums[node.name][2] / sums[node.name][3]),
        )
        for node in quantized.graph.nodes
        if node.op is not Op.INPUT
    ]
    return sorted(losses, key=lambda loss: -loss.added_error)[:MAX_LISTED_LAYER_COUNT]


def _crop_corner(values: np.ndarray, size_multiple: int) -> torch.Tensor:
    corner = values[:MAX_CROP_SIDE, :MAX_CROP_SIDE]
    padding = [(0, -length % size_multiple) for length in corner.shape[:2]]
    return from_bytes(torch.from_numpy(np.pad(corner, [*padding, (0, 0)], "edge"))[None])
