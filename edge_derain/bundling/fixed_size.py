"""Adding the files of `export --size` to a bundle: the standalone models and the NPU format."""

from edge_derain.bundling.profiles import Profile
from edge_derain.bundling.verification import verify_npu_model, verify_standalone
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.formats.artifacts import add_file, build_graph, make_write_options
from edge_derain.formats.metadata import FLOAT_ENCODING, describe_standalone
from edge_derain.formats.table import NPU_FORMAT, get_format
from edge_derain.models.architectures import DISTILLATION_HINT, get_architecture
from edge_derain.runtime.checks.frame_sizes import Size
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import Artifact, Bundle, Model
from edge_derain.runtime.inference.standalone import get_standalone_file_name
from edge_derain.uncertainty.tabulation import INT8, get_tables

# Smaller frames have too few pixels to verify. A standalone model is not tiled, so larger ones
# need several gigabytes.
MIN_SIDE, MAX_SIDE, MAX_SHORT_SIDE = 32, 4096, 2160


def validate_fixed_size(size: Size | None, profile: Profile, architecture: str) -> None:
    """Raise unless a model of `architecture` can be exported for `profile` with this `size`."""
    if size is None:
        if NPU_FORMAT in profile.formats:
            raise DerainError(
                f"The format {NPU_FORMAT} of {profile.name} has a static shape. "
                "Set `size` to the frames' width and height, such as 1280x720."
            )
        return
    is_pair = isinstance(size, tuple | list) and [*map(type, size)] == [int, int]
    if (
        not is_pair
        or not all(MIN_SIDE <= side <= MAX_SIDE for side in size)
        or size[0] * size[1] > MAX_SIDE * MAX_SHORT_SIDE
    ):
        raise DerainError(
            f"`size` must be a width and a height from {MIN_SIDE} to {MAX_SIDE}, with at most as "
            f"many pixels as {MAX_SIDE}x{MAX_SHORT_SIDE}, not {size!r}."
        )
    if not get_architecture(architecture).quantizable:
        raise DerainError(
            f"`size` adds INT8 models, but {architecture} runs only in FP32. {DISTILLATION_HINT}"
        )
    if all(get_format(name).precision != INT8 for name in profile.get_formats(architecture)):
        raise DerainError(
            f"`size` adds INT8 models, so {profile.name} needs an INT8 format for the runner to "
            "verify them against. Add one to the profile's `formats`."
        )


def add_fixed_size_files(
    bundle: Bundle, model: Model, checkpoint: Checkpoint, profile: Profile, size: Size
) -> None:
    """Write and verify the files of `model`, whose artifacts and probe must be in `bundle`."""
    add_standalone_model(bundle, model, checkpoint, size)
    verify_standalone(bundle, model)
    if NPU_FORMAT in profile.formats:
        file_name = _add_npu_model(bundle, model, checkpoint, size)
        verify_npu_model(bundle, model, checkpoint, _get_int8_artifact(model), file_name)


def add_standalone_model(bundle: Bundle, model: Model, checkpoint: Checkpoint, size: Size) -> None:
    from edge_derain.formats.standalone import write_standalone  # imports ONNX

    artifact = _get_int8_artifact(model)
    graph, tables = build_graph(INT8, checkpoint), get_tables(checkpoint, INT8, artifact.format)
    metadata = describe_standalone(model, checkpoint)
    content = write_standalone(graph, model, tables, size, metadata, "tensorrt" in bundle.backends)
    add_file(bundle, get_standalone_file_name(model.kind), content)


def _add_npu_model(bundle: Bundle, model: Model, checkpoint: Checkpoint, size: Size) -> str:
    """Add the model and its tables, and return the model's path within the bundle."""
    from edge_derain.formats.onnx_npu import write_npu_int8  # imports ONNX

    graph = build_graph(INT8, checkpoint)
    file_name = model.get_file_path(f"model-{NPU_FORMAT}.onnx")
    options = make_write_options(model, checkpoint, graph, FLOAT_ENCODING, size)
    add_file(bundle, file_name, write_npu_int8(graph, options))
    tables = get_tables(checkpoint, INT8)
    add_file(bundle, model.get_file_path(f"tables-{NPU_FORMAT}.npz"), tables.to_bytes())
    return file_name


def _get_int8_artifact(model: Model) -> Artifact:
    return next(artifact for artifact in model.artifacts if artifact.precision == INT8)
