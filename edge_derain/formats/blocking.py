"""Filling the CPU kernels' vector lanes by computing a block of pixels at once.

The kernels work on 16 output channels at a time, so a convolution with 3 costs as much as one with
16, and ONNX Runtime has only a far slower kernel for it. A larger, strided filter gives the same
sums for a whole block of pixels as its channels, and depth-to-space rearranges them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_derain.quantization.graph import Graph, Node, Op

VECTOR_LANE_COUNT = 16


def pack_output_convolutions(graph: Graph, min_channel_count: int = 1) -> Graph:
    """Return a bit-exact equivalent of `graph` whose output convolutions compute pixel blocks.

    Each uses the cheapest block size that gives at least `min_channel_count` channels, or the
    cheapest of all if none does.
    """
    downsampling = compute_downsampling_factors(graph)
    for output in graph.outputs.values():
        conv = graph.get_scale_source(output)
        if conv.op is not Op.CONV or conv.stride > 1:
            continue
        # Frame sides are only guaranteed to be multiples of the largest downsampling factor.
        max_side = max(downsampling.values()) // downsampling[conv.name]
        sides = [side for side in (1, 2, 4) if max_side % side == 0]
        wide_sides = [side for side in sides if conv.channels * side**2 >= min_channel_count]
        side = min(wide_sides or sides, key=lambda side: _estimate_cost(conv, side))
        if side > 1:
            graph = _rewrite_in_blocks(graph, conv, output, side)
    return graph


def pad_channels(graph: Graph, multiple: int) -> Graph:
    """Return an equivalent graph with channels between convolutions zero-padded to `multiple`."""
    for name in (node.name for node in graph.nodes if node.channels % multiple):
        conv, consumers = graph[name], graph.get_consumers(graph[name])
        if not consumers or any(node.op is not Op.CONV for node in (conv, *consumers)):
            continue
        assert conv.weight is not None and conv.weight_scale is not None and conv.bias is not None
        channel_padding, no_padding = (0, -conv.channels % multiple), (0, 0)
        padded = replace(
            conv,
            channels=conv.channels + sum(channel_padding),
            weight=np.pad(conv.weight, [channel_padding, no_padding, no_padding, no_padding]),
            weight_scale=np.pad(conv.weight_scale, channel_padding, "edge"),
            bias=np.pad(conv.bias, channel_padding),
        )
        graph = graph.with_node(padded)
        for consumer in consumers:
            assert consumer.weight is not None
            weight = np.pad(consumer.weight, [no_padding, channel_padding, no_padding, no_padding])
            graph = graph.with_node(replace(consumer, weight=weight))
    return graph


def pack_pixel_groups(conv: Node, group_size: int) -> Node:
    """Return `conv` for an input that packs `group_size` pixels of a row into the channel axis.

    The output is packed in the same layout. Its rows are padded and strided as before, while
    its columns have a stride of 1 and a centred kernel.
    """
    assert conv.weight is not None
    radius = -(-conv.padding // group_size)  # in groups, to each side
    left_padding, columns = radius * group_size - conv.padding, (2 * radius + 1) * group_size
    starts = range(left_padding, left_padding + group_size, conv.stride)
    weight = _shift_filters(conv, [(0, x) for x in starts], (conv.kernel, columns))
    filters, channels, rows, _ = weight.shape
    weight = weight.reshape(filters, channels, rows, -1, group_size).transpose(0, 4, 1, 2, 3)
    return _with_filters(conv, weight.reshape(filters, group_size * channels, rows, -1))


def find_row_upsampled_outputs(graph: Graph) -> list[Node]:
    """Return the outputs that are the depth-to-space of a 1x1 convolution.

    In OpenVINO, `split_by_rows` of such a convolution is faster than the transpose that it avoids.
    """
    pairs = ((output, graph[output.inputs[0]]) for output in graph.outputs.values())
    return [
        output
        for output, source in pairs
        if output.op is Op.DEPTH_TO_SPACE and source.op is Op.CONV and source.kernel == 1
    ]


def split_by_rows(conv: Node, block_size: int) -> list[Node]:
    """Return one convolution for each row of a block, so that depth-to-space copies whole rows."""
    assert conv.weight is not None and conv.weight_scale is not None and conv.bias is not None
    return [
        replace(
            conv,
            name=f"{conv.name}/row_{row_index}",
            channels=len(indices),
            weight=conv.weight[indices],
            weight_scale=conv.weight_scale[indices],
            bias=conv.bias[indices],
        )
        for row_index, indices in enumerate(np.split(np.arange(conv.channels), block_size))
    ]


def flatten_kernel(conv: Node) -> Node:
    """Return the 1x1 equivalent of `conv`, whose kernel is its stride, after space-to-depth."""
    assert conv.weight is not None
    weight = conv.weight.transpose(0, 2, 3, 1).reshape(conv.channels, -1, 1, 1)
    return replace(conv, stride=1, weight=weight)


def compute_downsampling_factors(graph: Graph) -> dict[str, int]:
    """Return each node's downsampling factor, which is 0 for a global mean and its descendants."""
    factors: dict[str, int] = {}
    for node in graph.nodes:
        input_factor = max((factors[name] for name in node.inputs), default=1)
        if node.op is Op.MEAN:
            factors[node.name] = 0
        elif node.op is Op.DEPTH_TO_SPACE:
            factors[node.name] = input_factor // node.stride
        else:
            factors[node.name] = input_factor * node.stride
    return factors


def _estimate_cost(conv: Node, side: int) -> float:
    vector_count = -(-conv.channels * side**2 // VECTOR_LANE_COUNT)
    return vector_count * (conv.kernel + side - 1) ** 2 / side**2


def _shift_filters(
    conv: Node, offsets: Sequence[tuple[int, ...]], size: tuple[int, int]
) -> np.ndarray:
    """Return zero-padded filters of `size`: a copy of `conv.weight` at each of `offsets`."""
    assert conv.weight is not None
    weight = np.zeros((len(offsets), *conv.weight.shape[:2], *size), conv.weight.dtype)
    for filters, (top, left) in zip(weight, offsets, strict=True):
        filters[..., top : top + conv.kernel, left : left + conv.kernel] = conv.weight
    return weight.reshape(-1, *weight.shape[2:])


def _with_filters(conv: Node, weight: np.ndarray, order: np.ndarray | slice = np.s_[:]) -> Node:
    """Return `conv` with `weight`, which holds copies of its filters, permuted by `order`."""
    assert conv.weight_scale is not None and conv.bias is not None
    scale, bias = (
        np.resize(values, len(weight))[order] for values in (conv.weight_scale, conv.bias)
    )
    return replace(conv, channels=len(weight), weight=weight[order], weight_scale=scale, bias=bias)


def _rewrite_in_blocks(graph: Graph, conv: Node, output: Node, side: int) -> Graph:
    """Replace `conv` by a convolution of stride `side` and a depth-to-space node.

    `output` is `conv` itself, or its depth-to-space, which is merged into the new one.
    """
    kernel, inner_stride = (
        conv.kernel + side - 1,
        output.stride,
    )  # 1 where there is no depth-to-space
    weight = _shift_filters(conv, [*np.ndindex(side, side)], (kernel, kernel))
    order = (
        np.arange(len(weight))
        .reshape(side, side, inner_stride, inner_stride, -1)
        .swapaxes(1, 2)
        .ravel()
    )
    blocked = replace(_with_filters(conv, weight, order), name=f"{conv.name}_blocks", stride=side)
    depth_to_space = Node(
        output.name,
        Op.DEPTH_TO_SPACE,
        (blocked.name,),
        output.channels,
        side * inner_stride,
        scale=output.scale,
    )
    other_nodes = (node for node in graph.nodes if node.name not in (conv.name, output.name))
    return replace(graph, nodes=(*other_nodes, blocked, depth_to_space))


def split_depth_to_space(graph: Graph) -> Graph:
    """Return a bit-exact equivalent of `graph` in which depth-to-space by 4 is two steps of 2.

    Rockchip's compiler implements it as a transposed convolution, whose cost per output pixel is
    proportional to the square of the block size.
    """
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        if node.op is Op.DEPTH_TO_SPACE and node.stride == 4:
            conv = graph[node.inputs[0]]
            assert conv.weight is not None
            # From (outer row, inner row, outer column, inner column) to the outer block first.
            order = np.arange(conv.channels).reshape(2, 2, 2, 2, -1).swapaxes(1, 2).ravel()
            nodes[conv.name] = _with_filters(conv, conv.weight, order)
            outer = replace(node, name=f"{node.name}_outer", channels=4 * node.channels, stride=2)
            nodes[outer.name] = outer
            node = replace(node, inputs=(outer.name,), stride=2)
        nodes[node.name] = node
    return replace(graph, nodes=tuple(nodes.values()))
