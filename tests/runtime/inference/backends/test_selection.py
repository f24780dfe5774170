"""Backend selection, which must never fall back to a slower backend silently."""

import subprocess
import sys

import pytest

from edge_derain import Derainer, DerainError


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        "edge_derain.runtime.inference.backends.selection.log.warning",
        lambda text, *values: messages.append(text % values),
    )
    return messages


def test_selection_fails_on_jetson_without_tensorrt(export_bundle, fake_jetson, block_imports):
    bundle = export_bundle("jetson")
    block_imports("tensorrt")
    with pytest.raises(
        DerainError, match=r"sudo apt install nvidia-jetpack.*--backend onnxruntime"
    ):
        Derainer(bundle)
    assert "as a fallback" in Derainer(bundle, "onnxruntime").backend.describe()


def test_selection_fails_on_jetson_without_gpu_access(
    export_bundle, fake_jetson, install_tensorrt, cuda
):
    install_tensorrt()
    cuda.has_device = False
    with pytest.raises(DerainError, match=r"no CUDA-capable device.*`video`"):
        Derainer(export_bundle("jetson"))


def test_selection_rejects_jetpack_4(export_bundle, fake_jetson, install_tensorrt):
    install_tensorrt("8.2.1.9")
    with pytest.raises(DerainError, match=r"8\.2\.1\.9 is older than 8\.5.*JetPack 5"):
        Derainer(export_bundle("jetson"))


def test_selection_falls_back_to_cpu_on_workstation_with_warning(
    export_bundle, write_system_files, install_tensorrt, cuda, warnings
):
    install_tensorrt()
    cuda.has_device = False
    assert "CPU, as a fallback for TensorRT" in Derainer(export_bundle("jetson")).backend.describe()
    assert "no NVIDIA GPU" in warnings[-1]


def test_selection_of_onnxruntime_uses_cpu_despite_gpu(export_bundle, install_tensorrt):
    install_tensorrt()
    assert "on the CPU" in Derainer(export_bundle("jetson"), "onnxruntime").backend.describe()


def test_selection_falls_back_only_without_explicit_backend(export_bundle, block_imports, warnings):
    bundle = export_bundle("x86")
    block_imports("openvino")
    assert Derainer(bundle).backend.name == "onnxruntime"
    assert warnings[-1].startswith("Using onnxruntime, because openvino does not load")
    with pytest.raises(DerainError, match="pip install openvino"):
        Derainer(bundle, "openvino")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "litert"}, "runs on openvino or onnxruntime, not on litert"),
        ({"precision": "fp16"}, "holds int8, not fp16"),
        ({"model": "balanced"}, "holds realtime, not balanced"),
        ({"device": "NPU"}, "finds no device NPU here, only CPU"),
        ({"device": "GPU", "backend": "onnxruntime"}, "Only the backend openvino"),
        ({"threads": 0}, "above 0"),
    ],
)
def test_selection_errors_list_available_options(export_bundle, options, message):
    with pytest.raises(DerainError, match=message):
        Derainer(export_bundle("x86"), **options)


def test_selection_rejects_tflite_runtime_with_numpy_2(export_bundle, tmp_path):
    (tmp_path / "tflite_runtime").mkdir()
    (tmp_path / "tflite_runtime/interpreter.py").touch()
    code = (
        "import sys; from edge_derain import Derainer\n"
        "sys.modules['ai_edge_litert'] = None; Derainer(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, export_bundle("arm")]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "pip install 'numpy<2'" in completed.stderr.splitlines()[-1]
