"""The TensorRT backend against a fake of each major version of the API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.fake_tensorrt import VERSIONS
from hypothesis import given
from hypothesis import strategies as st

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.backends import tensorrt_engines
from edge_derain.runtime.inference.backends.tensorrt_engines import OptimizationProfile
from edge_derain.runtime.inference.bundle import Model


@pytest.fixture
def bundle(export_bundle):
    return export_bundle("jetson")


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("version", VERSIONS)
def test_tensorrt_matches_onnxruntime_on_each_version(
    install_tensorrt, bundle, frame, version, precision
):
    install_tensorrt(version)
    derainer = Derainer(bundle, precision=precision)
    result, expected = derainer(frame), Derainer(bundle, "onnxruntime", precision=precision)(frame)

    assert derainer.backend.describe() == f"TensorRT {version} on Orin"
    # The CPU provider picks other float kernels once it knows the size.
    assert np.abs(result.image - expected.image.astype(int)).mean() < 0.1
    assert np.abs(result.codes - expected.codes.astype(int)).mean() < 0.5
    assert set(derainer.backend.inspect_last_kernels().convolutions.values()) == {precision}


@pytest.mark.parametrize("version", VERSIONS[:2])
def test_tensorrt_weak_typing_constrains_reductions_to_fp32(
    install_tensorrt, bundle, frame, version
):
    tensorrt = install_tensorrt(version)
    Derainer(bundle, precision="fp16")(frame)
    network, config = tensorrt.last_build
    layers = map(network.get_layer, range(network.num_layers))
    constraints = {(layer.type, layer.precision) for layer in layers if hasattr(layer, "precision")}
    assert constraints == {(tensorrt.LayerType.REDUCE, tensorrt.float32)}
    assert "PREFER_PRECISION_CONSTRAINTS" in config.flags


@pytest.mark.parametrize("version", VERSIONS)
def test_tensorrt_binds_both_video_inputs_on_each_version(
    install_tensorrt, export_bundle, clip, version
):
    bundle = export_bundle("jetson", "video", evaluate=False)
    install_tensorrt(version)
    results, expected = (
        np.array([result.image for result in Derainer(bundle, name).stream(clip, always_on=True)])
        for name in ("tensorrt", "onnxruntime")
    )
    assert np.abs(results - expected.astype(int)).mean() < 0.1


def test_tensorrt_workspace_fits_fused_network_at_1080p(install_tensorrt, bundle):
    tensorrt, derainer = install_tensorrt(), Derainer(bundle)
    derainer.backend.compile_network(1080, 1920)
    workspace = tensorrt.last_build[1].pools[tensorrt.MemoryPoolType.WORKSPACE]
    assert workspace >= 1080 * 1920 * Derainer(bundle, "onnxruntime").backend.bytes_per_pixel


def test_tensorrt_shares_engine_and_buffers_across_sizes(install_tensorrt, cuda, bundle, frame):
    tensorrt, derainer = install_tensorrt(), Derainer(bundle)
    first = derainer(frame)
    expected = first.image.copy(), first.codes.copy()
    for height, width in (1, 1), (4, 700), (700, 4), (23, 61):
        assert derainer(np.zeros((height, width, 3), np.uint8)).image.shape == (height, width, 3)

    assert tensorrt.built_shapes == [(1, 720, 1280, 3)] and cuda.allocation_count == 3
    for result in first, derainer(frame):
        np.testing.assert_equal((result.image, result.codes), expected)


def test_tensorrt_frees_gpu_memory_with_engine(install_tensorrt, cuda, bundle, monkeypatch):
    monkeypatch.setattr(
        "edge_derain.runtime.inference.backends.network_cache.PHOTO_MEMORY", 0
    )  # caches only one network
    install_tensorrt()
    derainer = Derainer(bundle)
    for shape in (4, 4, 3), (1000, 4, 3), (4, 4, 3):
        derainer(np.zeros(shape, np.uint8))
        assert (len(cuda.device), len(cuda.pinned), len(cuda.streams)) == (3, 3, 1)
    del derainer
    assert not (cuda.device or cuda.pinned or cuda.streams)


@given(st.integers(1, 2500), st.integers(1, 2500), st.sampled_from([4, 8, 32]))
def test_optimization_profile_contains_frame_size(rows, columns, step):
    height, width = rows * step, columns * step
    min_shape, max_shape = OptimizationProfile.from_frame_size(
        height, width, Model("", "", step, 0, [])
    )
    assert min_shape == (step, step) and height <= max_shape[0] and width <= max_shape[1]
    assert max_shape[0] % step == max_shape[1] % step == 0


def test_optimization_profiles_up_to_1080p_number_four():
    model, sides = Model("", "", 4, 0, []), range(4, 1921, 52)
    profiles = {
        OptimizationProfile.from_frame_size(h, w, model)
        for h in sides
        for w in sides
        if min(h, w) <= 1080
    }
    assert len(profiles) == 4


def test_engine_cache_key_includes_model_gpu_and_version(install_tensorrt, cuda, bundle, frame):
    def count_builds(version="10.3.0", precision="int8"):
        tensorrt = install_tensorrt(version)
        Derainer(bundle, precision=precision)(frame)
        return len(tensorrt.built_shapes)

    assert [
        count_builds(),
        count_builds(),
        count_builds(precision="fp16"),
        count_builds("10.7.0"),
    ] == [1, 0, 1, 1]
    cuda.multiprocessor_count = 8  # another module that is also called Orin
    assert count_builds() == 1
    cuda.multiprocessor_count = 16
    assert count_builds() == 0


def test_engine_cache_rebuilds_stale_engine(install_tensorrt, bundle, frame):
    tensorrt = install_tensorrt()
    expected = Derainer(bundle)(frame).image
    tensorrt.failing_stage = "deserialize"
    np.testing.assert_array_equal(Derainer(bundle)(frame).image, expected)
    assert len(tensorrt.built_shapes) == 2


def test_cuda_context_is_activated_in_each_thread(install_tensorrt, bundle, frame):
    install_tensorrt()
    derainer = Derainer(bundle)
    expected = derainer(frame).image
    with ThreadPoolExecutor(1) as executor:
        np.testing.assert_array_equal(executor.submit(derainer, frame).result().image, expected)


@pytest.mark.parametrize(("version", "step"), [("8.5.2.2", "working"), ("11.4.1", "step 1 of 2")])
def test_engine_build_logs_progress(install_tensorrt, bundle, frame, monkeypatch, version, step):
    was_logged = threading.Event()
    monkeypatch.setattr(tensorrt_engines, "PROGRESS_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(
        tensorrt_engines.log,
        "info",
        lambda text, *values: step in text % values and was_logged.set(),
    )
    install_tensorrt(version).on_build = lambda: was_logged.wait(20)
    Derainer(bundle)(frame)
    assert was_logged.is_set()


def test_engine_build_is_cancelled_by_interrupt_and_not_cached(
    install_tensorrt, bundle, frame, compiled_cache_directory, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    class Executor(ThreadPoolExecutor):
        def shutdown(self, wait):
            shutdown_started.set()
            super().shutdown(wait)

    tensorrt, shutdown_started = install_tensorrt(), threading.Event()
    tensorrt.on_build = lambda: shutdown_started.wait(20)
    monkeypatch.setattr(tensorrt_engines, "wait", raise_interrupt)
    monkeypatch.setattr(tensorrt_engines, "ThreadPoolExecutor", Executor)
    with pytest.raises(KeyboardInterrupt):
        Derainer(bundle)(frame)
    assert not tensorrt.built_shapes and not compiled_cache_directory.exists()


@pytest.mark.parametrize(
    ("stage", "message"), [("parse", "In node 3: unsupported"), ("build", "any implementation")]
)
def test_engine_build_failure_reports_tensorrt_message(
    install_tensorrt, bundle, cli, stage, message
):
    install_tensorrt().failing_stage = stage
    status, out, err = cli("bench", "--bundle", bundle, "--size", "8x8")
    assert status == 2 and message in err and not out


def test_cuda_out_of_memory_raises_derain_error(install_tensorrt, cuda, bundle, frame):
    install_tensorrt()
    cuda.is_out_of_memory = True
    with pytest.raises(DerainError, match="out of memory"):
        Derainer(bundle)(frame)


def test_tensorrt_keeps_engines_of_concurrent_streams(install_tensorrt, cuda, bundle, frame):
    install_tensorrt()
    frames = frame, frame[:16], np.tile(frame[:, :8], (25, 1, 1))  # the last needs another engine
    expected = [Derainer(bundle)(image, always_on=True).image for image in frames]
    allocation_count = cuda.allocation_count
    with Derainer(bundle) as derainer:
        streams = [derainer.stream([image] * 3, always_on=True) for image in frames]
        for results in zip(*streams, strict=True):
            np.testing.assert_equal([result.image for result in results], expected)
        assert cuda.allocation_count - allocation_count == 2 * 3
    assert not (cuda.device or cuda.pinned or cuda.streams)
