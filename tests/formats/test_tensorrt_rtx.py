"""NVIDIA's own ONNX parser and builder, which TensorRT-RTX runs without a GPU.

`pip install -e ".[nvidia]"` installs it. docs/targets.md says what these tests do not show.
"""

import ctypes
import importlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edge_derain.bundling.fixed_size import add_standalone_model
from edge_derain.bundling.profiles import load_profile
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.checkpoints.shipped import list_shipped_models
from edge_derain.formats.artifacts import build_export_source, describe_model, write_artifact
from edge_derain.formats.onnx_tensorrt import TensorRtWriter
from edge_derain.formats.table import get_format
from edge_derain.runtime.inference.bundle import Bundle

pytestmark = pytest.mark.slow


class CompilationError(Exception):
    pass


@pytest.fixture(scope="module")
def build_engine():
    """A function that returns the size of the engine of an ONNX model, for an Ampere GPU."""
    spec = importlib.util.find_spec("onnxruntime_ep_nv_tensorrt_rtx")
    if spec is None:
        pytest.skip("TensorRT-RTX is not installed")
    for pattern in "libtensorrt_rtx.so.*", "libtensorrt_onnxparser_rtx.so.*":
        ctypes.CDLL(str(next(Path(spec.origin).parent.glob(pattern))))
    trt = importlib.import_module("tensorrt_rtx_bindings")
    logger = trt.Logger(trt.Logger.ERROR)

    def build(content):
        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(content):
            raise CompilationError(f"parser: {parser.get_error(0)}")
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM86, 0)
        for tensor in map(network.get_input, range(network.num_inputs)):
            if -1 in tensor.shape:
                small, large = ((1, *size, tensor.shape[3]) for size in ((8, 8), (720, 1280)))
                profile.set_shape(tensor.name, small, large, large)
        config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise CompilationError("builder")
        return engine.nbytes

    return build


@pytest.mark.parametrize("name", list_shipped_models())
def test_tensorrt_rtx_builds_every_onnx_file_of_jetson_bundle(build_engine, name, tmp_path):
    profile, checkpoint = load_profile("jetson"), load_model(name)
    model = describe_model(checkpoint, name)
    bundle = Bundle(tmp_path, profile.name, profile.backends, [model], {})
    for format_name in profile.get_formats(checkpoint.architecture):
        source = build_export_source(get_format(format_name).precision, checkpoint)
        model.artifacts.append(write_artifact(bundle, model, checkpoint, format_name, source))
    add_standalone_model(bundle, model, checkpoint, (1278, 719))
    paths = [*tmp_path.rglob("*.onnx")]
    assert len(paths) == 3
    for path in paths:
        assert build_engine(path.read_bytes()) > 100_000, path


def set_nonzero_zero_point(model):
    quantizer = next(node for node in model.graph.node if node.op_type == "QuantizeLinear")
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == quantizer.input[2])
    tensor.CopyFrom(numpy_helper.from_array(np.array(3, np.int8), tensor.name))


def transpose_before_cast(model):
    model.graph.node[0].attribute[0].i = onnx.TensorProto.UINT8


@pytest.mark.parametrize("mutate", [set_nonzero_zero_point, transpose_before_cast])
def test_tensorrt_rtx_rejects_invalid_model(build_engine, mutate):
    model = TensorRtWriter(load_model("realtime").quantized).write()
    mutate(model)
    with pytest.raises(CompilationError):
        build_engine(model.SerializeToString())
