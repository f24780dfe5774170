"""UDR-S2Former's FP32 formats in their real runtimes, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from edge_derain.formats.onnx_traced import TracedNetwork, write_tensorrt_fp32
from edge_derain.formats.table import FLOAT_FORMATS
from edge_derain.formats.tensorrt_rules import find_tensorrt_float_violations
from edge_derain.models.prediction import from_bytes, to_bytes
from edge_derain.models.udr.s2former import Scale, UDRS2Former
from edge_derain.runtime.errors import CheckFailedError
from edge_derain.runtime.inference.backends.selection import BACKENDS
from edge_derain.runtime.inference.bundle import Artifact, Model

SIDE = 160  # a fifth of its pixels is more than TensorRT's top-k takes


@pytest.fixture(scope="module")
def traced():
    """Every kind of block of the full network, with no layer near zero."""
    torch.manual_seed(0)
    network = UDRS2Former([Scale(16, 1, 2, 1), Scale(32, 1, 2, 1)], 32, latent_blocks=1).eval()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return TracedNetwork(network, SIDE, residual_zero=128)


@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_traced_network_matches_pytorch(traced, name):
    frame = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    with torch.no_grad():
        outputs = traced.network(from_bytes(torch.tensor(frame[None])))[:2]
    expected = to_bytes(torch.cat(outputs, dim=1))[0].numpy().astype(int)

    artifact_format = FLOAT_FORMATS[name]
    artifact = Artifact(
        name,
        artifact_format.precision,
        artifact_format.files,
        artifact_format.backends,
        128,
        "",
        {},
    )
    backend = BACKENDS[artifact_format.workstation_backend](
        Model("", "", 1, 0, []), artifact, artifact_format.write(traced), threads=1
    )
    differences = np.abs(np.dstack([*backend.run({"frame": frame}).values()]) - expected)
    assert expected.std(axis=(0, 1)).min() > 5
    assert differences.max() <= 1 and differences.mean() < 0.002


def test_tensorrt_float_rules_reject_top_k_above_maximum(traced):
    model = copy.deepcopy(traced.model)
    k = next(node.input[1] for node in model.graph.node if node.op_type == "TopK")
    (constant,) = (tensor for tensor in model.graph.initializer if tensor.name == k)
    constant.CopyFrom(numpy_helper.from_array(np.array([3841]), k))
    assert "at most 3840" in " ".join(find_tensorrt_float_violations(model))


def test_write_tensorrt_fp32_rejects_unsupported_operator():
    class SineNetwork(nn.Module):
        def forward(self, image):
            return image.sin(), image[:, :2]

    with pytest.raises(CheckFailedError, match="Sin is not known to import"):
        write_tensorrt_fp32(TracedNetwork(SineNetwork(), 8, 128))
