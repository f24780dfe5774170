"""Networks that run in PyTorch, behind the same signatures as the exported artifacts."""

from functools import partial

import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.formats.artifacts import build_export_source, make_reference_predictor
from edge_derain.models.architectures import get_architecture
from edge_derain.models.inference import Predictor, make_predictor, open_stream
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.checks.scoring import StreamFactory
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.tiling import Tensors
from edge_derain.uncertainty.tabulation import FLOAT, build_nominal_tables, get_tables


def make_float_predictor(checkpoint: Checkpoint) -> Predictor:
    return make_predictor(
        build_float_network(checkpoint), get_architecture(checkpoint.architecture)
    )


def make_float_stream_factory(checkpoint: Checkpoint) -> StreamFactory:
    """Return a stream factory for the checkpoint's float network."""
    return _make_stream_factory(make_float_predictor(checkpoint), checkpoint, FLOAT)


def make_simulated_stream_factory(
    checkpoint: Checkpoint, precision: str, *, rounded: bool
) -> StreamFactory:
    """Return a stream factory that simulates the artifacts of `precision`.

    `rounded` selects whether activations are rounded between layers.
    """
    network = make_reference_predictor(
        build_export_source(precision, checkpoint), checkpoint, rounded=rounded
    )
    return _make_stream_factory(network, checkpoint, precision)


def capture_network_inputs(checkpoint: Checkpoint, pair: NamedPair) -> Tensors:
    """Return the network's inputs for the rainy frame of the clip (clean, rainy, clean)."""
    calls, tables = [], build_nominal_tables()

    def record_inputs(inputs: Tensors) -> Derained:
        calls.append({name: values.copy() for name, values in inputs.items()})
        return Derained(pair.clean.copy(), np.zeros_like(pair.clean[..., :2]), tables)

    kind = get_architecture(checkpoint.architecture).kind
    stream = Stream(FunctionModel(record_inputs, kind), always_on=True)
    for frame in pair.clean, pair.rainy, pair.clean:
        stream.push(frame)
    stream.flush()
    return next(inputs for inputs in calls if np.array_equal(inputs[FRAME], pair.rainy))


def _make_stream_factory(
    network: Predictor, checkpoint: Checkpoint, precision: str
) -> StreamFactory:
    kind = get_architecture(checkpoint.architecture).kind
    return partial(open_stream, network, kind, get_tables(checkpoint, precision))
