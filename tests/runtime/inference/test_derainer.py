"""The Python API on every CPU runtime."""

import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.backends.network_cache import CompiledNetworkCache
from edge_derain.runtime.inference.tiling import VIDEO_MEMORY

on_every_runtime = pytest.mark.parametrize(
    ("target", "backend"), [("x86", "openvino"), ("x86", "onnxruntime"), ("arm", "litert")]
)


def get_output_arrays(result):
    return result.image, result.codes, result.sigma


@on_every_runtime
def test_derainer_is_thread_safe(export_bundle, rainy_pairs, target, backend):
    derainer = Derainer(export_bundle(target), backend, threads=1)
    frames = [rainy[: 64 + n // 8] for n, (rainy, _) in enumerate(rainy_pairs)]
    expected = [[array.copy() for array in get_output_arrays(derainer(frame))] for frame in frames]
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(derainer, frames * 2)]
    np.testing.assert_equal([get_output_arrays(result) for result in results], expected * 2)


@on_every_runtime
def test_derainer_accepts_any_memory_layout_without_modifying_input(
    export_bundle, rainy_pairs, target, backend
):
    derainer, frame = (
        Derainer(export_bundle(target), backend, threads=1),
        rainy_pairs[0][0][:32, :48].copy(),
    )
    original, expected = frame.copy(), derainer(frame).image
    read_only = np.frombuffer(frame.tobytes(), np.uint8).reshape(frame.shape)
    for view in read_only, np.asfortranarray(frame), frame[::-1, :, ::-1].copy()[::-1, :, ::-1]:
        np.testing.assert_array_equal(derainer(view).image, expected)
    np.testing.assert_array_equal(frame, original)


@pytest.mark.parametrize(
    ("invalid_frame", "description"),
    [
        (np.zeros((8, 8, 3), np.float32), "float32"),
        (np.zeros(8, np.uint8), r"\(8,\)"),
        (np.zeros((8, 8, 4), np.uint8), r"\(8, 8, 4\)"),
        (np.zeros((1, 8, 8, 3), np.uint8), r"\(1, 8, 8, 3\)"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        (None, "NoneType"),
    ],
)
def test_derainer_rejects_invalid_frame(export_bundle, invalid_frame, description):
    with pytest.raises(DerainError, match=f"uint8 RGB array of shape .*, not .*{description}"):
        Derainer(export_bundle("arm"))(invalid_frame)


@on_every_runtime
def test_backend_reports_unreadable_model(export_bundle, frame, target, backend):
    valid_backend = Derainer(export_bundle(target), backend).backend
    invalid_backend = type(valid_backend)(
        valid_backend.model,
        valid_backend.artifact,
        [b"a newer format"] * len(valid_backend.contents),
        1,
    )
    with pytest.raises(DerainError, match=r"cannot compile model-int8.*upgrade the runtime"):
        invalid_backend.run({"frame": frame})


def test_backend_reports_out_of_memory_during_inference(export_bundle):
    program = (
        "import resource, sys, numpy, edge_derain\n"
        "backend = edge_derain.Derainer(sys.argv[1], 'onnxruntime', threads=1).backend\n"
        "frame = numpy.zeros((4096, 4096, 3), numpy.uint8)\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 100 * 2**20,) * 2)\n"
        "backend.run({'frame': frame})"
    )
    completed = subprocess.run(
        [sys.executable, "-c", program, export_bundle()], capture_output=True
    )
    assert b"DerainError: ONNX Runtime" in completed.stderr and b"cannot run" in completed.stderr


_MANY_SIZES_SCRIPT = """
import sys, numpy
from edge_derain import Derainer
from edge_derain.runtime.system_info import read_peak_memory

derain = Derainer(sys.argv[1], sys.argv[2], 1)
for size in range(int(sys.argv[3])):
    derain(numpy.zeros((96 - 4 * (size // 10), 96 - 4 * (size % 10), 3), numpy.uint8))
    print(read_peak_memory())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@on_every_runtime
def test_derainer_memory_is_bounded_over_many_sizes(export_bundle, target, backend):
    size_count = (
        30 if backend == "openvino" else 200
    )  # it compiles slowly, and kept 0.7 MB for each
    command = [
        sys.executable,
        "-c",
        _MANY_SIZES_SCRIPT,
        export_bundle(target),
        backend,
        str(size_count),
    ]
    peaks = [*map(int, subprocess.check_output(command).split())]
    assert peaks[-1] - peaks[4] < 8e6


@pytest.mark.skipif(not shutil.which("strace"), reason="native code is only seen by strace")
def test_runner_opens_no_network_socket(export_bundle, tmp_path):
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()

    def count_network_sockets(*arguments):
        # Every socket call is made to fail, so even a failing test sends nothing.
        strace = ["strace", "-fo", trace, "--seccomp-bpf", "-etrace=socket"]
        strace.append("-einject=socket:error=EACCES")
        # Without our own opt-outs, and without CI=true, which also silences OpenVINO.
        environment = {"PATH": os.environ["PATH"], "HOME": home, "EDGE_DERAIN_CACHE": tmp_path}
        completed = subprocess.run(
            [*strace, sys.executable, *arguments], env=environment, capture_output=True
        )
        return trace.read_text().count("AF_INET"), completed.stdout

    assert count_network_sockets("-c", "import socket; socket.socket()")[0] == 1
    for target, backend_count in ("x86", 2), ("arm", 1):
        bench = "bench", "--compare", "--size", "8x8", "--seconds", "0.01", "--json"
        socket_count, stdout = count_network_sockets(export_bundle(target) / "run.pyz", *bench)
        assert socket_count == 0 and len(json.loads(stdout)["results"]) == backend_count
    assert not [*home.iterdir()]  # where telemetry would keep its identifiers and queued events


def spy_on_compilation(derainer):
    backend = derainer.video_model.backend
    backend.compile_network = Mock(wraps=backend.compile_network)
    return backend.compile_network


def test_network_cache_compiles_two_alternating_sizes_once(export_bundle, frame):
    derainer, rotated = Derainer(export_bundle(), threads=1), np.rot90(frame)
    compile_mock = spy_on_compilation(derainer)
    first, _, again, _ = (derainer(image).image for image in [frame, rotated] * 2)
    assert compile_mock.call_count == 2
    np.testing.assert_array_equal(first, again)
    for image in frame[:8], frame:  # a third size frees the older one
        derainer(image)
    assert compile_mock.call_count == 4


def test_network_cache_keeps_size_of_each_open_stream(export_bundle, frame):
    derainer = Derainer(export_bundle("arm"), threads=1)
    compile_mock = spy_on_compilation(derainer)
    streams = {height: derainer.open_stream(always_on=True) for height in (8, 16, 24, 32)}
    for _ in range(3):
        for height in streams:
            streams[height].push(frame[:height])
    assert compile_mock.call_count == len(streams)
    streams.clear()
    gc.collect()
    for image in frame, frame[:8]:
        derainer(image)
    assert compile_mock.call_count == 6


def test_network_cache_keeps_size_of_each_thread(export_bundle, frame):
    derainer, barrier = Derainer(export_bundle("arm"), threads=1), threading.Barrier(4)
    compile_mock = spy_on_compilation(derainer)

    def derain_repeatedly(height):
        for _ in range(3):
            derainer(frame[:height])
            barrier.wait(60)

    with ThreadPoolExecutor(4) as threads:
        [*threads.map(derain_repeatedly, (8, 16, 24, 32))]
    assert compile_mock.call_count == 4


def test_network_cache_respects_memory_limit_across_callers():
    networks, compile_mock = CompiledNetworkCache(), Mock()
    backend = Mock(compile_network=compile_mock)
    backend.estimate_memory_bytes.return_value = 0.9 * VIDEO_MEMORY
    callers = [threading.Thread() for _ in range(3)]

    def count_compilations(active_callers):
        compile_mock.reset_mock()
        for index, caller in [*enumerate(active_callers)] * 2:
            networks.get_or_compile(backend, (index, 1), caller)
        return compile_mock.call_count

    assert count_compilations(callers[:2]) == 2
    assert count_compilations(callers) == 4  # two of the three are cached at any time


def test_derainer_returns_bgr_for_bgr_input(export_bundle, frame):
    expected = Derainer(export_bundle("arm"))(frame, always_on=True)
    derainer, bgr = Derainer(export_bundle("arm"), bgr=True), frame[..., ::-1]
    for result in derainer(bgr, always_on=True), *derainer.stream([bgr], always_on=True):
        np.testing.assert_equal(
            get_output_arrays(result), (expected.image[..., ::-1], *get_output_arrays(expected)[1:])
        )


@pytest.mark.parametrize("channels", [(), (1,)])
def test_derainer_returns_greyscale_for_greyscale_input(export_bundle, frame, channels):
    derainer, grey = Derainer(export_bundle("arm")), frame[..., 1]
    expected = derainer(np.dstack([grey] * 3))
    result = derainer(grey.reshape(*grey.shape, *channels))
    assert result.image.shape == (*grey.shape, *channels)
    np.testing.assert_equal(
        result.image.squeeze(), cv2.cvtColor(expected.image, cv2.COLOR_RGB2GRAY)
    )
    np.testing.assert_equal(result.sigma, expected.sigma)


def test_result_is_picklable_after_derainer_is_closed(export_bundle, frame):
    with Derainer(export_bundle("arm")) as derainer:
        (result,), stream = derainer.stream([frame], always_on=True), derainer.open_stream(True)
    copy = pickle.loads(pickle.dumps(result))
    np.testing.assert_equal(
        *(
            (*get_output_arrays(output), output.interval(0.9), output.rain)
            for output in (copy, result)
        )
    )
    for use in derainer, stream.push:
        with pytest.raises(DerainError, match="has been closed"):
            use(frame)


@pytest.mark.parametrize("rate", [0, -25, float("nan"), "25"])
def test_stream_rejects_invalid_frame_rate_eagerly(export_bundle, rate):
    with pytest.raises(DerainError, match="frame_rate must be above 0"):
        Derainer(export_bundle("arm")).stream([], rate)


_FORK_SCRIPT = """
import os, signal, sys, numpy
from edge_derain import Derainer, DerainError

derain = Derainer(sys.argv[1], sys.argv[2], threads=2)
frame = numpy.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=numpy.uint8)
for has_run in False, True:
    derain.backend.lock.acquire()  # as if another thread were in the middle of a frame
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(derain(frame[:40]).image.sum(), flush=True)
        except DerainError as error:
            print(error, flush=True)
        del derain
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    derain.backend.lock.release()
    derain(frame)
print(derain(frame[:40]).image.sum())
"""


@on_every_runtime
def test_derainer_after_fork_works_or_suggests_spawn(export_bundle, target, backend):
    command = [sys.executable, "-c", _FORK_SCRIPT, export_bundle(target), backend]
    before_use, after_use, in_parent = subprocess.check_output(command, text=True).splitlines()
    assert before_use == in_parent
    assert '"spawn"' in after_use if backend == "openvino" else after_use == in_parent
