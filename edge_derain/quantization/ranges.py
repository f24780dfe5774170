"""Calibration of the initial activation scales, which quantization-aware training refines."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.quantization.graph import Graph, Op
from edge_derain.quantization.simulation import BYTE_SCALE, FakeQuantizedNetwork, get_io_node_names

SAMPLES_PER_BATCH = 20_000
# The largest activations come from the brightest streaks, so clipping errors are weighted more than
# rounding errors.
CLIPPING_PENALTY = 4.0
# A global mean gives few calibration samples, and clipping it would bias the whole frame.
GLOBAL_POOL_HEADROOM = 1.25
BRIGHTENING_HEADROOM = 24  # intensity levels
# A fraction of the residual's energy. The halos of synthetic streaks have half of this.
NEGLIGIBLE_BRIGHTENING = 0.005


@torch.no_grad()
def calibrate_activation_ranges(graph: Graph, batches: Iterable[Sequence[Tensor]]) -> Graph:
    """Assign a scale to every node of a float `graph`, from `batches` in input units."""
    simulation = FakeQuantizedNetwork(graph)
    generator = torch.Generator().manual_seed(0)
    samples: dict[str, list[Tensor]] = defaultdict(list)
    pooled_names = set()
    for batch in batches:
        for node, values in simulation.iter_activations(*batch):
            flat = values.permute(0, 2, 3, 1).flatten()
            if values.shape[2:] == (1, 1):
                pooled_names.add(node.name)
            elif node.name != graph.residual:  # the offset needs its extremes
                flat = flat[torch.randint(len(flat), (SAMPLES_PER_BATCH,), generator=generator)]
            samples[node.name].append(flat)

    io_names = get_io_node_names(graph)
    scales: dict[str, float] = {}
    for node in graph.nodes:
        values = torch.cat(samples[node.name])
        if node.name in io_names:
            scales[node.name] = BYTE_SCALE
        elif node.op is Op.DEPTH_TO_SPACE:
            scales[node.name] = scales[node.inputs[0]]
        elif node.name in pooled_names:
            scales[node.name] = GLOBAL_POOL_HEADROOM * _compute_absmax_scale(values)
        else:
            scales[node.name] = _compute_mse_scale(values)

    nodes = tuple(replace(node, scale=scales[node.name]) for node in graph.nodes)
    offset = _choose_residual_offset(torch.cat(samples[graph.residual]))
    return with_residual_offset(replace(graph, nodes=nodes), offset)


def with_residual_offset(graph: Graph, offset: int) -> Graph:
    """Fold `offset`, in intensity levels, into the bias of the residual's convolution."""
    output_conv = graph.get_scale_source(graph[graph.residual])
    assert output_conv.bias is not None
    shifted = replace(
        output_conv, bias=output_conv.bias + (offset - graph.residual_offset) * BYTE_SCALE
    )
    return replace(graph.with_node(shifted), residual_offset=offset)


def clamp_residual_if_non_positive(graph: Graph, residuals: Sequence[Tensor]) -> Graph:
    """Limit the residual's range to values <= 0 if the positive `residuals` are negligible.

    Saturation then acts as a ReLU, which keeps rain-free pixels exact despite quantization noise.
    """
    targets = torch.cat([*residuals])
    brightening = targets.relu().square().sum()
    is_negligible = brightening < NEGLIGIBLE_BRIGHTENING * targets.square().sum()
    return with_residual_offset(graph, 127) if is_negligible else graph


def _compute_absmax_scale(values: Tensor) -> float:
    return max(values.abs().max().item(), 1e-3) / 127


def _compute_mse_scale(values: Tensor) -> float:
    magnitudes = values.abs()
    candidates = _compute_absmax_scale(values) * torch.linspace(0.25, 1, 31)
    rounding_error = candidates**2 / 12 * (magnitudes > 0).sum()
    clippable = magnitudes[magnitudes > 127 * candidates[0]]
    clipping_error = (clippable - 127 * candidates[:, None]).relu().square().sum(dim=1)
    return candidates[(rounding_error + CLIPPING_PENALTY * clipping_error).argmin()].item()


def _choose_residual_offset(residuals: Tensor) -> int:
    """Return an offset that fits `residuals` in uint8, with spare range for brighter streaks."""
    low, high = (extreme.item() * LEVELS_PER_UNIT for extreme in residuals.aminmax())
    centred_offset, headroom_offset = -(low + high) / 2, 127 - high - BRIGHTENING_HEADROOM
    return round(min(max(centred_offset, headroom_offset, 0), 127 - BRIGHTENING_HEADROOM))
