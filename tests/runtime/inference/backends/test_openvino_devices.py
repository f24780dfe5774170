"""OpenVINO device selection, with Intel's GPUs and NPU faked by the CPU."""

import numpy as np
import pytest

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.backends.imports import import_openvino

DEVICES = {"CPU": "Core Ultra", "GPU.0": "Intel Graphics", "GPU.1": "Arc A380", "NPU": "AI Boost"}
CPU_ONLY = {"INFERENCE_NUM_THREADS", "ENABLE_CPU_PINNING"}


@pytest.fixture
def compilations(export_bundle, monkeypatch):
    """The device and the options of each compilation."""
    export_bundle()  # with the real Core
    openvino, calls = import_openvino(), []

    class FakeCore(openvino.Core):
        available_devices = tuple(DEVICES)

        def get_property(self, device, name):
            return {"FULL_DEVICE_NAME": DEVICES[device]}[name]

        def compile_model(self, model, device, options):
            calls.append((device, options))
            return super().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    monkeypatch.setattr(openvino, "Core", FakeCore)
    return calls


@pytest.mark.parametrize(
    ("requested", "resolved"), [("gpu", "GPU.0"), ("GPU.1", "GPU.1"), ("NPU", "NPU")]
)
def test_openvino_compiles_for_requested_device(
    export_bundle, frame, compilations, requested, resolved
):
    expected, derainer = (
        Derainer(export_bundle())(frame),
        Derainer(export_bundle(), device=requested),
    )
    np.testing.assert_array_equal(derainer(frame).image, expected.image)
    device, options = compilations[-1]
    assert device == resolved and not CPU_ONLY & options.keys()
    assert derainer.backend.describe().endswith(f"on the {resolved} ({DEVICES[resolved]})")


def test_openvino_missing_device_fails_without_fallback(export_bundle, compilations, cli):
    status, _, err = cli("bench", "--bundle", export_bundle(), "--device", "GPU.2")
    assert status == 2 and "only CPU and GPU.0 and GPU.1 and NPU" in err


def test_doctor_lists_openvino_devices(compilations, cli):
    device_names = [
        line.split()[2] for line in cli("doctor").out.splitlines() if " --device " in line
    ]
    assert device_names == [*DEVICES]


def test_openvino_below_minimum_version_is_rejected(export_bundle, monkeypatch):
    bundle = export_bundle()
    monkeypatch.setattr(import_openvino(), "__version__", "2023.0.2-11065-e662b1a3301")
    with pytest.raises(DerainError, match=r"2023\.0\.2 is older than 2023\.1.*--upgrade"):
        Derainer(bundle, "openvino")
