"""The precision of the executed kernels, as reported by each runtime."""

import functools
import re

import pytest

from edge_derain import Derainer
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.quantization.graph import Op
from edge_derain.runtime.inference.backends.imports import import_litert
from edge_derain.runtime.inference.backends.selection import BACKENDS
from edge_derain.runtime.inference.bundle import Bundle


@pytest.mark.parametrize("model", ["realtime", "umffnet-t"])
@pytest.mark.parametrize(
    ("target", "backend"), [("x86", "openvino"), ("x86", "onnxruntime"), ("arm", "litert")]
)
def test_kernels_on_image_path_are_int8(export_bundle, frame, model, target, backend):
    graph = Checkpoint.load(find_model(model)).quantized
    convolutions = [node for node in graph.nodes if node.op is Op.CONV]
    gates = {node.name for node in convolutions if graph[node.inputs[0]].op is Op.MEAN}
    derainer = Derainer(export_bundle(target, model), backend, threads=1)
    derainer(frame)
    kernels = derainer.backend.inspect_last_kernels()

    assert len(kernels.convolutions) == len(convolutions)
    float_layers = {
        name.split("/")[0]
        for name, precision in kernels.convolutions.items()
        if precision != "int8"
    }
    assert float_layers <= gates
    if backend == "litert":
        assert re.fullmatch(r"(\d+) of \1 operators in 1 XNNPACK partition", kernels.note)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_kernels_report_float_precision(export_bundle, backend):
    bundle = Bundle.open(export_bundle("jetson"))
    (model,) = bundle.models
    (fp16,) = (artifact for artifact in model.artifacts if artifact.precision == "fp16")
    precisions = set(
        BACKENDS[backend].open(bundle, model, fp16, 1).inspect_kernels(8, 8).convolutions.values()
    )
    assert precisions and precisions <= {"fp16", "fp32"}


def test_kernels_report_missing_xnnpack(export_bundle, monkeypatch):
    derainer, litert = Derainer(export_bundle("arm")), import_litert()
    built_in = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter_without_delegates = functools.partial(
        litert.Interpreter, experimental_op_resolver_type=built_in
    )
    monkeypatch.setattr(litert, "Interpreter", interpreter_without_delegates)
    assert derainer.backend.inspect_kernels(8, 8).note.startswith("no XNNPACK")
