"""Writing a checkpoint's files and artifacts into a bundle, and loading them on the workstation."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.data.sources import get_rain_type
from edge_derain.data.synthetic.rain_types import STREAKS
from edge_derain.formats.activations import compute_peak_activations
from edge_derain.formats.metadata import describe_network
from edge_derain.formats.options import WriteOptions
from edge_derain.formats.table import get_format
from edge_derain.models.architectures import get_architecture
from edge_derain.models.inference import Predictor, make_predictor
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.quantization.graph import Graph
from edge_derain.quantization.lowering import lower_network
from edge_derain.quantization.ranges import with_residual_offset
from edge_derain.quantization.simulation import FakeQuantizedNetwork
from edge_derain.runtime.checks.frame_sizes import Size
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import Artifact, Bundle, Model
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.tiling import round_up
from edge_derain.uncertainty.tabulation import get_tables

if TYPE_CHECKING:
    from edge_derain.formats.onnx_traced import TracedNetwork

# The offset of the residual's 256 levels without range calibration. Drops darken as well as
# brighten.
STREAK_OFFSET = 96  # from -224 to +31
DROP_OFFSET = 56  # from -184 to +71


def describe_model(checkpoint: Checkpoint, name: str) -> Model:
    """Return the manifest entry of `checkpoint`, without artifacts."""
    architecture = get_architecture(checkpoint.architecture)
    return architecture.describe(name, checkpoint.architecture, checkpoint.provenance)


def add_file(bundle: Bundle, name: str, content: bytes) -> None:
    path = bundle.directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    bundle.hashes[name] = compute_sha256(content)


def write_artifact(
    bundle: Bundle,
    model: Model,
    checkpoint: Checkpoint,
    name: str,
    source: Graph | TracedNetwork,
    size: Size | None = None,
) -> Artifact:
    """Add the files of the format `name` and its tables. The result is not verified yet."""
    artifact_format = get_format(name)
    files = [model.get_file_path(file) for file in artifact_format.files]
    options = make_write_options(model, checkpoint, source, artifact_format.encoding, size)
    for file, content in zip(files, artifact_format.write(source, options), strict=True):
        add_file(bundle, file, content)
    tables = model.get_file_path(f"tables-{name}.npz")
    add_file(bundle, tables, get_tables(checkpoint, artifact_format.precision, name).to_bytes())
    backends = list(artifact_format.backends)
    artifact = Artifact(
        name, artifact_format.precision, files, backends, source.residual_zero, tables, {}
    )
    if isinstance(source, Graph):
        return replace(artifact, activations=compute_peak_activations(source))
    return artifact


def make_write_options(
    model: Model,
    checkpoint: Checkpoint,
    source: Graph | TracedNetwork,
    encoding: str,
    size: Size | None,
) -> WriteOptions:
    """Return the metadata of a file, and `size` rounded up to the model's size multiple."""
    metadata = describe_network(model, checkpoint, source.residual_zero, encoding)
    if size is None:
        return WriteOptions(metadata)
    width, height = (round_up(side, model.size_multiple) for side in size)
    return WriteOptions(metadata, (width, height))


def build_graph(precision: str, checkpoint: Checkpoint) -> Graph:
    quantized = checkpoint.quantized
    if precision == "int8":
        assert quantized is not None, "callers quantize first"
        return quantized
    inputs = get_architecture(checkpoint.architecture).inputs
    default_offset = (
        STREAK_OFFSET if get_rain_type(checkpoint.provenance) == STREAKS else DROP_OFFSET
    )
    # The INT8 graph may have learnt to rely on saturating at zero, but the float network has not.
    offset = min(quantized.residual_offset, STREAK_OFFSET) if quantized else default_offset
    return with_residual_offset(lower_network(build_float_network(checkpoint), inputs), offset)


def build_export_source(precision: str, checkpoint: Checkpoint) -> Graph | TracedNetwork:
    """Return the graph or traced network that the artifacts of `precision` are written from."""
    architecture = get_architecture(checkpoint.architecture)
    if architecture.quantizable:
        return build_graph(precision, checkpoint)
    # A writer, so imported only when used.
    from edge_derain.formats.onnx_traced import TracedNetwork

    assert architecture.fixed_side, "a trace holds for one size"
    return TracedNetwork(
        build_float_network(checkpoint), architecture.fixed_side, LEVELS_PER_UNIT + DROP_OFFSET
    )


def make_reference_predictor(
    source: Graph | TracedNetwork, checkpoint: Checkpoint, *, rounded: bool
) -> Predictor:
    """Return the reference for the artifacts of `source`. `rounded` enables fake quantization."""
    architecture = get_architecture(checkpoint.architecture)
    if not isinstance(source, Graph):
        return make_predictor(source.network, architecture)
    return make_predictor(
        FakeQuantizedNetwork(source if rounded else source.with_float_activations()), architecture
    )


def open_workstation_derainer(bundle: Bundle, model: Model, artifact: Artifact) -> Derainer:
    """Load `artifact` in its own runtime, or in that runtime's fallback on a workstation."""
    backend = get_format(artifact.format).workstation_backend
    # PyTorch's setting is the one limit on the threads of a workstation command.
    return Derainer(bundle, backend, torch.get_num_threads(), model=model, artifact=artifact)
