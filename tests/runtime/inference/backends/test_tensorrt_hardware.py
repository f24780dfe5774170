"""The real TensorRT on a real GPU. Skipped unless both are available."""

import pytest

from edge_derain import Derainer
from edge_derain.runtime.inference.backends.base import UnavailableError
from edge_derain.runtime.inference.backends.selection import BACKENDS

pytestmark = pytest.mark.gpu


def skip_unless_available(backend):
    try:
        BACKENDS[backend].check_availability()
    except UnavailableError as error:
        pytest.skip(error.reason)


@pytest.mark.parametrize("model", ["realtime", "umffnet-t", "video"])
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime-tensorrt"])
def test_check_passes_on_gpu(export_bundle, cli, backend, precision, model):
    skip_unless_available(backend)
    bundle = export_bundle("jetson", model)
    outcome = cli("check", "--bundle", bundle, "--backend", backend, "--precision", precision)
    assert outcome.status == 0, outcome


def test_int8_engine_has_int8_convolutions(export_bundle, frame):
    skip_unless_available("tensorrt")
    derainer = Derainer(export_bundle("jetson"), "tensorrt")
    derainer(frame)
    assert set(derainer.backend.inspect_last_kernels().convolutions.values()) == {"int8"}
