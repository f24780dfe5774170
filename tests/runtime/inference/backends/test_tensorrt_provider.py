"""ONNX Runtime's TensorRT provider, against a fake that caches engines as the real one does."""

from pathlib import Path

import numpy as np
import pytest
from helpers.fake_tensorrt import get_cpu_session

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.backends.imports import import_onnxruntime

PROVIDER = "TensorrtExecutionProvider"
SETTINGS = {"int8_enable", "fp16_enable", "max_workspace_size", "engine_cache_enable"}
SETTINGS |= {"engine_cache_path", *(f"profile_{end}_shapes" for end in ("min", "opt", "max"))}


def parse_profile_shapes(profile):
    entries = (entry.split(":") for entry in profile.split(","))
    return {name: [*map(int, shape.split("x"))] for name, shape in entries}


@pytest.fixture
def provider(cuda, block_imports, monkeypatch):
    class FakeSession:
        version, build_count = "10.3", 0

        def __init__(self, model, options, providers, enable_fallback=1):
            ((name, settings),) = providers
            assert name == PROVIDER and {key.removeprefix("trt_") for key in settings} <= SETTINGS
            assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
            assert settings.get("trt_int8_enable", False) == (b"QuantizeLinear" in model)
            self._model, self._may_fall_back = model, True
            self._min_shapes, self._max_shapes = (
                parse_profile_shapes(settings[f"trt_profile_{end}_shapes"])
                for end in ("min", "max")
            )
            engine = Path(settings["trt_engine_cache_path"]) / "graph_sm87.engine"
            if not engine.exists():
                FakeSession.build_count += 1
                engine.write_text(self.version)
            elif engine.read_text() != self.version:
                raise Exception("TensorRT EP could not deserialize engine from cache")

        def disable_fallback(self):
            self._may_fall_back = False

        def run(self, names, inputs):
            for name, tensor in inputs.items():
                shape = np.array(tensor.shape)
                assert all(self._min_shapes[name] <= shape) and all(shape <= self._max_shapes[name])
            assert not self._may_fall_back
            return get_cpu_session(self._model).run(names, inputs)

    block_imports("tensorrt")
    monkeypatch.setattr(import_onnxruntime(), "get_available_providers", lambda: [PROVIDER])
    monkeypatch.setattr(import_onnxruntime(), "InferenceSession", FakeSession)
    return FakeSession


@pytest.fixture
def bundle(export_bundle):
    return export_bundle("jetson")


@pytest.fixture
def video_bundle(export_bundle):
    """Request this fixture before `provider`, because export needs the real ONNX Runtime."""
    return export_bundle("jetson", "video", evaluate=False)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_provider_runs_on_jetson_without_tensorrt_python_api(
    bundle, provider, fake_jetson, install_tensorrt, frame, precision
):
    derainer = Derainer(bundle, precision=precision)
    assert "with TensorRT on Orin" in derainer.backend.describe()
    install_tensorrt()
    expected = Derainer(bundle, "tensorrt", precision=precision)(frame)
    np.testing.assert_array_equal(derainer(frame).image, expected.image)


def test_provider_binds_both_video_inputs(video_bundle, provider, install_tensorrt, clip):
    def derain_clip(backend):
        derainer = Derainer(video_bundle, backend)
        return [result.image for result in derainer.stream(clip, always_on=True)]

    install_tensorrt()
    np.testing.assert_equal(derain_clip("onnxruntime-tensorrt"), derain_clip("tensorrt"))


def test_provider_engine_is_cached_and_rebuilt_when_stale(bundle, provider, frame):
    for version, size, build_count in (
        ("10.3", 30, 1),
        ("10.3", 9, 1),
        ("10.7", 9, 2),
        ("10.7", 9, 2),
    ):
        provider.version = version
        Derainer(bundle)(frame[:size])
        assert provider.build_count == build_count


def test_provider_load_failure_includes_install_hint(bundle, provider, frame, monkeypatch):
    def create_session_without_provider(model, options, providers, **settings):
        session_class = import_onnxruntime().capi.onnxruntime_inference_collection.InferenceSession
        return session_class(model, options, [], **settings)

    monkeypatch.setattr(import_onnxruntime(), "InferenceSession", create_session_without_provider)
    with pytest.raises(DerainError, match=r"CPU EP.*built for your TensorRT"):
        Derainer(bundle)(frame)


def test_provider_error_reports_cause_of_failed_fallback(bundle, provider, frame, monkeypatch):
    def raise_fallback_error(*_, **__):
        raise Exception("Conflicting session configuration") from RuntimeError("no libnvinfer.so")

    monkeypatch.setattr(provider, "__init__", raise_fallback_error)
    with pytest.raises(DerainError, match="no libnvinfer"):
        Derainer(bundle)(frame)
