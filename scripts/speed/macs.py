"""A model's multiply-accumulate (MAC) count, and a benchmark of this machine's peak MAC rate."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edge_derain.formats.blocking import compute_downsampling_factors
from edge_derain.formats.table import FORMATS
from edge_derain.quantization.graph import MAX_QUANTIZED_WEIGHT, Graph, Node, Op
from edge_derain.runtime.inference.backends.selection import BACKENDS
from edge_derain.runtime.inference.bundle import FRAME, Artifact, Model

# Wide enough to saturate the kernels, and small enough to stay in the CPU cache.
_CHANNEL_COUNT, _LAYER_COUNT, _SIZE = 128, 8, (64, 96)


def count_macs_per_pixel(graph: Graph) -> float:
    downsampling = compute_downsampling_factors(graph)
    return sum(
        node.weight.size / downsampling[node.name] ** 2
        for node in graph.nodes
        if node.weight is not None and downsampling[node.name]
    )


def build_convolution_benchmark(name: str, threads: int) -> tuple[Callable[[], object], float]:
    """Return a job that runs 3x3 INT8 convolutions in the format `name`, and its MAC count."""
    rng = np.random.default_rng(0)
    nodes = [Node(FRAME, Op.INPUT, (), 3, scale=1)]

    def add_convolution(name: str, source: Node, channels: int, kernel: int) -> None:
        shape = channels, source.channels, kernel, kernel
        weight = rng.integers(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT, shape, np.int8)
        scale, bias = np.full(channels, 1e-3, np.float32), np.zeros(channels, np.float32)
        nodes.append(Node(name, Op.CONV, (source.name,), channels, 1, True, 1, weight, scale, bias))

    for depth in range(_LAYER_COUNT):
        add_convolution(f"layer_{depth}", nodes[-1], _CHANNEL_COUNT, 3 if depth else 1)
    features = nodes[-1]
    add_convolution("residual", features, 3, 1)
    add_convolution("uncertainty", features, 2, 1)
    graph, artifact_format = Graph(tuple(nodes), "residual", "uncertainty"), FORMATS[name]
    artifact = Artifact(
        name,
        artifact_format.precision,
        [*artifact_format.files],
        [*artifact_format.backends],
        0,
        "",
        {},
    )
    backend = BACKENDS[artifact_format.workstation_backend](
        Model("", "", 1, 0, []), artifact, artifact_format.write(graph), threads
    )
    frame = rng.integers(256, size=(*_SIZE, 3), dtype=np.uint8)
    return partial(backend.run, {FRAME: frame}), count_macs_per_pixel(graph) * frame[..., 0].size
