import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.formats.onnx_cpu import write_onnxruntime_int8
from edge_derain.formats.onnx_tensorrt import TensorRtWriter, write_tensorrt_int8
from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.formats.tensorrt_rules import find_tensorrt_violations
from edge_derain.runtime.errors import CheckFailedError


def load_graph(name):
    return Checkpoint.load(find_model(name)).quantized


@pytest.mark.parametrize("name", ["umffnet-t", "realtime"])
def test_tensorrt_writer_output_is_valid_onnx_without_violations(name):
    model = TensorRtWriter(load_graph(name)).write()
    onnx.checker.check_model(model, full_check=True)
    assert find_tensorrt_violations(model) == []


def find_nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def set_constant(model, name, value):
    (tensor,) = (t for t in model.graph.initializer if t.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value), name))


def make_quantizer_mutation(index, value):
    return lambda m: set_constant(m, find_nodes(m, "QuantizeLinear")[0].input[index], value)


MUTATIONS = {
    "standard opsets": lambda m: setattr(m.opset_import[0], "version", 19),
    "IR version": lambda m: setattr(m, "ir_version", 10),
    "not known to import": lambda m: setattr(find_nodes(m, "Relu")[0], "op_type", "QLinearAdd"),
    "both be given": lambda m: find_nodes(m, "QuantizeLinear")[0].input.pop(),
    "int8 zeros": make_quantizer_mutation(2, np.int8(3)),
    "positive": make_quantizer_mutation(1, np.float32(0)),
    "one scale": make_quantizer_mutation(1, np.ones(3, np.float32)),
    "axis 0": lambda m: find_nodes(m, "QuantizeLinear")[1].ClearField("attribute"),
}


@pytest.mark.parametrize("rule", MUTATIONS)
def test_tensorrt_rules_name_each_violation(rule):
    model = TensorRtWriter(load_graph("realtime")).write()
    MUTATIONS[rule](model)
    assert rule in " ".join(find_tensorrt_violations(model))


def test_tensorrt_rules_reject_cpu_and_float_models():
    graph = load_graph("realtime")
    cpu_violations = " ".join(
        find_tensorrt_violations(onnx.load_from_string(*write_onnxruntime_int8(graph)))
    )
    for rule in "int8 zeros", "float constant", "DQ must follow Q", "only be cast", "from a cast":
        assert rule in cpu_violations
    float_violations = " ".join(find_tensorrt_violations(OnnxWriter(graph).write()))
    assert "Q/DQ on its input" in float_violations and "skip input" in float_violations


def test_write_tensorrt_int8_raises_on_violation(monkeypatch):
    monkeypatch.setattr(TensorRtWriter, "_is_fused_into_sum", lambda self, node: False)
    with pytest.raises(CheckFailedError, match="prevents their fusion"):
        write_tensorrt_int8(load_graph("realtime"))
