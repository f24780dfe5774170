"""Correction of the constant error that weight quantization leaves in the residual.

Weights oscillate between adjacent integers until the last training step, and each change shifts the
output slightly. A shift of half an intensity level changes most rain-free pixels by one level. That
barely affects PSNR, but no distribution centred on the output can model it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edge_derain.quantization.graph import Graph
from edge_derain.quantization.simulation import BYTE_SCALE, FakeQuantizedNetwork


@torch.no_grad()
def correct_bias(graph: Graph, batches: Iterable[tuple[Sequence[Tensor], Tensor]]) -> Graph:
    """Shift the output biases so that the median error on (inputs, target) `batches` is zero."""
    output = graph[graph.residual]
    output_conv = graph.get_scale_source(output)
    unrounded = FakeQuantizedNetwork(graph.with_node(replace(output_conv, scale=None)))
    max_residual = (255 - graph.residual_zero) * BYTE_SCALE
    errors = torch.cat(
        [unrounded(*inputs).residual.clamp(max=max_residual) - target for inputs, target in batches]
    )

    # Before depth-to-space, each position in a block has separate filters.
    block_size = 1 if output is output_conv else output.stride
    by_filter = (
        errors.unfold(2, block_size, block_size)
        .unfold(3, block_size, block_size)
        .permute(4, 5, 1, 0, 2, 3)
    )
    shift = by_filter.reshape(output_conv.channels, -1).median(dim=1).values.numpy()
    return FakeQuantizedNetwork(
        graph.with_node(replace(output_conv, bias=output_conv.bias - shift))
    ).to_graph()
