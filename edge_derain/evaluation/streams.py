"""Stream factories for a bundle's artifacts. Nothing here imports PyTorch."""

from functools import partial

from edge_derain.runtime.checks.scoring import StreamFactory
from edge_derain.runtime.inference.derainer import Derainer


def make_artifact_stream_factory(derain: Derainer) -> StreamFactory:
    """Return a factory of streams that run the network on every frame, rainy or not."""
    return partial(derain.open_stream, always_on=True)
