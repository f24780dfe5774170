"""How much working memory a graph needs, from which the runner sizes its tiles."""

from edge_derain.formats.blocking import compute_downsampling_factors
from edge_derain.quantization.graph import Graph


def compute_peak_activations(graph: Graph) -> float:
    """Return the peak count of live activation values per input pixel."""
    downsampling = compute_downsampling_factors(graph)
    last_use = {name: step for step, node in enumerate(graph.nodes) for name in node.inputs}
    live_sizes: dict[str, float] = {}
    peak = 0.0
    for step, node in enumerate(graph.nodes):
        if downsampling[node.name]:  # a global mean has negligible size
            live_sizes[node.name] = node.channels / downsampling[node.name] ** 2
        peak = max(peak, sum(live_sizes.values()))
        live_sizes = {name: size for name, size in live_sizes.items() if last_use.get(name) != step}
    return peak
