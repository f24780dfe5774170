"""`export --size`: the standalone models, the NPU format, the files' metadata and the examples."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers.faulty_models import rewrite_bundle_file
from helpers.probes import use_small_probe

import edge_derain
from edge_derain.bundling import fixed_size
from edge_derain.bundling.fixed_size import validate_fixed_size
from edge_derain.bundling.profiles import load_profile
from edge_derain.bundling.verification import verify_standalone
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.formats import onnx_npu, standalone
from edge_derain.formats.standalone_state import VideoState
from edge_derain.quantization.ranges import with_residual_offset
from edge_derain.runtime.checks.probe import Probe
from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.inference.backends.imports import import_litert, import_openvino
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.standalone import OnnxSession, run_standalone

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH, HEIGHT = SIZE = 101, 67
PADDED_WIDTH, PADDED_HEIGHT = 104, 72
PROFILE = """
name = "all"
formats = ["openvino-int8", "tflite-int8", "npu-int8"]
backends = ["openvino", "litert"]
requirements = []
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def profile_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "all.toml"
    path.write_text(PROFILE)
    return path


@pytest.fixture(scope="module")
def bundle(profile_path):
    models, directory = ["realtime", "video"], profile_path.with_name("bundle")
    with use_small_probe():
        edge_derain.export(profile_path, model=models, out=directory, size=SIZE, report=False)
    return Bundle.open(directory)


@pytest.fixture(scope="module")
def frames(bundle):
    video_model = bundle.models[1]
    clip = next(Probe.from_bundle(bundle, video_model).read_clips(bundle, video_model))
    return np.stack([pair.rainy[:HEIGHT, :WIDTH] for pair in clip])


def read_onnx_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def read_tflite_metadata(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    return {
        entry.name.decode(): model.buffers[entry.buffer].data.tobytes().decode()
        for entry in model.metadata
    }


def read_openvino_metadata(path):
    return import_openvino().Core().read_model(path).get_rt_info("framework").astype(dict)


@pytest.mark.parametrize(
    ("file_name", "read_metadata"),
    [
        ("model-npu-int8.onnx", read_onnx_metadata),
        ("model-int8.tflite", read_tflite_metadata),
        ("model-int8.xml", read_openvino_metadata),
    ],
)
def test_artifact_metadata_matches_manifest(bundle, file_name, read_metadata):
    for model in bundle.models:
        metadata = read_metadata(bundle.directory / model.get_file_path(file_name))
        expected = {
            "name": model.name,
            "edge_derain_version": edge_derain.__version__,
            "checkpoint_sha256": bundle.hashes[model.get_file_path("checkpoint.safetensors")],
            "residual_zero": str(model.artifacts[0].residual_zero),
            "size_multiple": "8",
            "data_terms": "\n\n".join(load_model(model.name).get_data_terms()),
        }
        assert expected.items() <= metadata.items()
        assert all(metadata[f"tensor.{name}"] for name in (*model.inputs, *model.outputs))


def test_standalone_metadata_describes_every_tensor(bundle):
    for model in bundle.models:
        path = bundle.directory / f"standalone/{model.kind}.onnx"
        graph, metadata = onnx.load(path).graph, read_onnx_metadata(path)
        described = {key.removeprefix("tensor.") for key in metadata if key.startswith("tensor.")}
        assert described == {tensor.name for tensor in (*graph.input, *graph.output)}


def test_readme_and_metadata_state_limits_of_fixed_size_files(bundle):
    readme = bundle.read("README.md").decode()
    assert "for fixed cameras only" in readme and "`video/model-npu-int8.onnx` is for" in readme
    metadata = read_onnx_metadata(bundle.directory / "standalone/video.onnx")
    assert "camera must be fixed" in metadata["tensor.state"]


def test_tflite_signature_runs_at_default_shape(bundle):
    interpreter = import_litert().Interpreter(str(bundle.directory / "video/model-int8.tflite"))
    runner = interpreter.get_signature_runner()
    shapes = {name: tensor["shape"] for name, tensor in runner.get_input_details().items()}
    outputs = runner(**{name: np.zeros(shape, np.int8) for name, shape in shapes.items()})
    assert outputs["residual"].shape == (1, PADDED_HEIGHT, PADDED_WIDTH, 3)
    assert outputs["uncertainty"].shape == (1, PADDED_HEIGHT, PADDED_WIDTH, 2)


def test_npu_model_is_static_nchw_with_qdq_on_every_tensor(bundle):
    graph = onnx.load(bundle.directory / "video/model-npu-int8.onnx").graph
    shape = [dimension.dim_value for dimension in graph.output[0].type.tensor_type.shape.dim]
    assert shape == [1, 3, PADDED_HEIGHT, PADDED_WIDTH]
    producers = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear", "Relu"):
            assert node.op_type in ("Conv", "Add", "Mul", "DepthToSpace")
            assert {producers[name] for name in node.input[:2]} == {"DequantizeLinear"}
    assert {producers[tensor.name] for tensor in graph.output} == {"DequantizeLinear"}


def get_standalone_statuses(cli, directory):
    result = cli("check", "--bundle", directory, "--json")
    verdicts = json.loads(result.out)["verdicts"]
    return [verdict["status"] for verdict in verdicts if verdict["name"] == "standalone"]


def test_check_fails_only_standalone_model_that_differs_from_runner(cli, bundle, tmp_path):
    directory = shutil.copytree(bundle.directory, tmp_path / "bundle")
    model = onnx.load(directory / "standalone/image.onnx")
    (table,) = (tensor for tensor in model.graph.initializer if tensor.dims == [2048])
    table.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) * 1.1, table.name)
    )
    rewrite_bundle_file(Bundle.open(directory), "standalone/image.onnx", model.SerializeToString())
    assert get_standalone_statuses(cli, directory) == ["fail", "pass"]


@pytest.mark.parametrize(
    ("module", "function", "file_name"),
    [(standalone, "write_standalone", "image.onnx"), (onnx_npu, "write_npu_int8", "npu-int8.onnx")],
)
def test_verification_rejects_wrong_file(
    bundle, profile_path, tmp_path, monkeypatch, module, function, file_name
):
    write = getattr(module, function)

    def write_shifted_residual(graph, *arguments):
        shifted = with_residual_offset(graph, graph.residual_offset - 5)
        return write(replace(shifted, residual_offset=graph.residual_offset), *arguments)

    monkeypatch.setattr(module, function, write_shifted_residual)
    copy = Bundle.open(shutil.copytree(bundle.directory, tmp_path / "bundle"))
    profile = load_profile(str(profile_path))
    with pytest.raises(CheckFailedError, match=f"{file_name} differs"):
        fixed_size.add_fixed_size_files(copy, copy.models[0], load_model("realtime"), profile, SIZE)


def test_verification_rejects_video_model_without_history(bundle, tmp_path, monkeypatch):
    add_changes = VideoState.add_changes
    monkeypatch.setattr(VideoState, "add_changes", lambda state: [add_changes(state)[2]] * 4)
    copy = Bundle.open(shutil.copytree(bundle.directory, tmp_path / "bundle"))
    fixed_size.add_standalone_model(copy, copy.models[1], load_model("video"), SIZE)
    with pytest.raises(CheckFailedError, match=r"video\.onnx differs"):
        verify_standalone(copy, copy.models[1])


@pytest.mark.parametrize(
    ("size", "formats", "architecture", "message"),
    [
        (None, ["tflite-int8", "npu-int8"], "video", "Set `size`"),
        ((8, 720), ["tflite-int8"], "video", "from 32 to 4096"),
        ((100_000, 32), ["tflite-int8"], "video", "from 32 to 4096"),
        ((4096, 4096), ["tflite-int8"], "video", "4096x2160"),
        ((7680, 4320), ["tflite-int8"], "video", "4096x2160"),
        ("1280x720", ["tflite-int8"], "video", "a width and a height"),
        ((1280.0, 720), ["tflite-int8"], "video", "a width and a height"),
        (SIZE, ["tflite-int8"], "udr-s2former", "only in FP32"),
        (SIZE, ["onnx-fp16"], "video", "needs an INT8 format"),
    ],
)
def test_validate_fixed_size_explains_error(size, formats, architecture, message):
    profile = load_profile(str(EXAMPLES / "rk3588.toml")).model_copy(update={"formats": formats})
    with pytest.raises(DerainError, match=message):
        validate_fixed_size(size, profile, architecture)


def assert_example_matches_session(command, open_session, bundle, frames):
    path = bundle.directory / "standalone/video.onnx"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output([*command, path], input=frames.tobytes(), env=environment)
    expected = [image for image, _ in run_standalone(open_session(path.read_bytes(), 1), frames)]
    assert not np.array_equal(expected, frames)
    np.testing.assert_array_equal(np.frombuffer(output, np.uint8).reshape(frames.shape), expected)

    truncated = frames.tobytes()[:-1]
    process = subprocess.run(
        [*command, path], input=truncated, env=environment, capture_output=True
    )
    assert process.returncode == 1 and b"Incomplete frame" in process.stderr


def test_python_example_derains_every_frame(bundle, frames):
    command = [sys.executable, EXAMPLES / "derain_video.py"]
    assert_example_matches_session(command, OnnxSession.from_onnxruntime, bundle, frames)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake and a C++ compiler")
def test_cpp_example_builds_against_openvino_wheel_and_derains_every_frame(
    bundle, frames, tmp_path
):
    package_directory = Path(import_openvino().__file__).parent / "cmake"
    for arguments in (
        ["-S", EXAMPLES, "-B", tmp_path, f"-DOpenVINO_DIR={package_directory}"],
        ["--build", tmp_path],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    command = [tmp_path / "derain_video"]
    assert_example_matches_session(command, OnnxSession.from_openvino, bundle, frames)
