"""The activation layout of both x86 runtimes: uint8, channels last."""

from edge_derain.quantization.graph import Graph, Node

DEPTH_TO_SPACE_ORDER = (0, 1, 3, 2, 4)


def get_zero_point(graph: Graph, node: Node) -> int:
    """Return the uint8 code that represents 0.

    After a ReLU it is 0, which makes the ReLU free. The grid is the trained one, but the rare
    codes above 127 stay exact where the other targets saturate.
    """
    return 0 if graph.get_scale_source(node).relu else 128


def get_depth_to_space_shapes(node: Node) -> tuple[tuple[int, ...], ...]:
    """Return the three channels-last reshapes of a depth-to-space. A transpose follows the first.

    The runtimes' own operator changes layout or moves single pixels; this copies longer runs.
    A reshape infers one size (-1) and copies others (0), so height and width are merged separately.
    """
    block, channels = node.stride, node.channels
    return (0, 0, 0, block, block * channels), (1, -1, 1, 0, block * channels), (1, 0, -1, channels)
