"""Measure live runs between a real RTSP camera, server and reader on loopback. Linux only.

    python scripts/measure_live.py latency    # the latency added between camera and reader
    python scripts/measure_live.py cpu        # CPU time per minute, dry and in rain
    python scripts/measure_live.py bursts     # frames kept through links that deliver in bursts
    python scripts/measure_live.py outage     # a reader survives a 30 s camera outage
    python scripts/measure_live.py restart    # publishing resumes after a 10 s server outage
    python scripts/measure_live.py soak       # 30 minutes with outages: leaks and timestamp error

In the last three, the camera's link delivers once a second, unless --burst-interval is 0.

It needs mediamtx and ffmpeg on the PATH. The exit status is 1 if a goal is missed.
"""

import argparse
import itertools
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from lib.bundles import write_benchmark_bundle
from lib.bursty_link import run_bursty_link
from lib.rtsp_server import (
    LOW_LATENCY_H264,
    RtspServer,
    fetch_metrics,
    find_free_port,
    spawn_process,
    wait_until,
)
from lib.video_files import write_video

from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.runtime.benchmark.frames import iter_rainy_frames, render_textured_scene
from edge_derain.runtime.inference.bundle import RUNNER

SIZE, FPS = (640, 360), 15
SOAK_SIZES, SOAK_FPS, SOAK_PERIOD_SECONDS = ((160, 96), (192, 128)), 5, 180
BURST_INTERVALS = 0.5, 1, 2
AUDIO_INPUT = "-re -f lavfi -i sine=r=8000:samples_per_frame=320"  # as cameras send G.711
CODE_BITS, CODE_BLOCK = 12, 48


@dataclass(frozen=True)
class LiveTestContext:
    directory: Path
    bundle: Path
    server: RtspServer
    seconds: float | None
    burst_interval: float
    python: str

    @contextmanager
    def start_run(
        self, output: object, *options: object
    ) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
        """Start a run on the camera. Yield its process and the port of its metrics."""
        with ExitStack() as stack:
            port, proxy_port = find_free_port(), 0
            if self.burst_interval:
                link = run_bursty_link(self.server.port, self.burst_interval)
                proxy_port = stack.enter_context(link)
            camera = self.server.get_url("camera", proxy_port=proxy_port)
            arguments = "run", camera, "--out", output, "--metrics", port, *options
            runner = stack.enter_context(
                spawn_process(self.python, self.bundle / RUNNER, *arguments, stdout=2)
            )
            wait_until(lambda: fetch_metrics(port).get("healthy"))
            yield runner, port

    def publish_loop(self, size: tuple[int, int], fps: int, is_rainy: bool) -> Any:
        """Publish a fixed scene, with audio. It is encoded in advance to save CPU time."""
        clip = self.directory / f"{size[0]}-{is_rainy}.mp4"
        if not clip.exists():
            scene, rng = render_textured_scene(*size), np.random.default_rng(0)
            noisy = (scene + rng.integers(4, size=scene.shape, dtype=np.uint8) for _ in range(fps))
            frames = iter_rainy_frames(scene, is_moving=False) if is_rainy else noisy
            write_video(clip, itertools.islice(frames, fps), fps, encoder="libx264")
        return self.server.run_camera(
            f"-re -stream_loop -1 -i {clip} {AUDIO_INPUT} -c:v copy -c:a pcm_alaw"
        )


def draw_frame_index(frame: np.ndarray, frame_index: int) -> np.ndarray:
    """Draw `frame_index` as a Gray code. A binary code's lowest bit would flicker like rain."""
    bits = ((frame_index ^ frame_index >> 1) >> np.arange(CODE_BITS) & 1).astype(np.uint8) * 255
    frame[:CODE_BLOCK, : CODE_BITS * CODE_BLOCK] = bits.repeat(CODE_BLOCK)[:, None]
    return frame


def decode_frame_index(frame: np.ndarray) -> int:
    centres = frame[CODE_BLOCK // 2, CODE_BLOCK // 2 :: CODE_BLOCK, 1][:CODE_BITS]
    bits = np.logical_xor.accumulate(centres[::-1] > 127)[::-1]
    return int(bits @ 2 ** np.arange(CODE_BITS))


def measure_latency(context: LiveTestContext) -> bool:
    """Compare when identical readers of the input and of the output receive each frame."""
    rainy = [
        *itertools.islice(iter_rainy_frames(render_textured_scene(*SIZE), is_moving=False), FPS)
    ]
    raw = f"-f rawvideo -pix_fmt rgb24 -s {SIZE[0]}x{SIZE[1]} -r {FPS} -i -"
    arrival_times: dict[str, dict[int, float]] = {"camera": {}, "clean": {}}

    def write_frames(pipe: Any) -> None:
        start = time.monotonic()
        with suppress(OSError, ValueError):  # the camera process has exited
            for frame_index in itertools.count():
                time.sleep(max(start + frame_index / FPS - time.monotonic(), 0))
                pipe.write(draw_frame_index(rainy[frame_index % FPS], frame_index).tobytes())

    with context.server.run_server(), ExitStack() as stack:
        inputs = f"{raw} {AUDIO_INPUT} {LOW_LATENCY_H264} -c:a pcm_alaw"
        camera_process = stack.enter_context(
            context.server.run_camera(inputs, stdin=subprocess.PIPE, bufsize=0)
        )
        threading.Thread(target=write_frames, args=(camera_process.stdin,), daemon=True).start()
        _, port = stack.enter_context(
            context.start_run(context.server.get_url("clean"), "--always-on")
        )
        for path, times in arrival_times.items():

            def record_arrival(frame: np.ndarray, times: dict[int, float] = times) -> None:
                times.setdefault(decode_frame_index(frame), time.monotonic())

            stack.enter_context(context.server.run_reader(path, SIZE, record_arrival))
        wait_until(
            lambda: min(map(len, arrival_times.values())) > 2 * FPS
        )  # skip the readers' start-up
        first = max(arrival_times["camera"])
        time.sleep(context.seconds or 20)
        metrics = fetch_metrics(port)
    frame_indices = [
        frame_index
        for frame_index in arrival_times["camera"]
        if first < frame_index <= max(arrival_times["clean"])
    ]
    latencies_ms = [
        1000 * (arrival_times["clean"][n] - arrival_times["camera"][n])
        for n in frame_indices
        if n in arrival_times["clean"]
    ]
    median, percentile_99 = np.percentile(latencies_ms, (50, 99))
    print(
        f"The run adds {median:.0f} ms, and {percentile_99:.0f} ms at the 99th percentile "
        f"(goal: under 400). {len(latencies_ms)} of {len(frame_indices)} frames arrived. "
        f"Its metrics report {1000 * metrics['latency_seconds']:.0f} ms, and "
        f"{metrics['frames_dropped_total']:.0f} frames dropped since it connected."
    )
    return percentile_99 < 400


def measure_cpu_time(context: LiveTestContext) -> bool:
    with context.server.run_server():
        for condition, options in (("dry", ()), ("rainy", ()), ("dry", ("--always-on",))):
            with (
                context.publish_loop(SIZE, FPS, condition == "rainy"),
                context.start_run(context.server.get_url("clean"), *options) as (_, port),
            ):
                time.sleep(3)
                start, before = time.monotonic(), fetch_metrics(port)
                time.sleep(context.seconds or 20)
                minutes, after = (time.monotonic() - start) / 60, fetch_metrics(port)
            cpu_seconds, runs, frames = (
                after[f"{name}_total"] - before[f"{name}_total"]
                for name in ("process_cpu_seconds", "network_runs", "frames_out")
            )
            print(
                f"{' '.join([condition, *options])}: {cpu_seconds / minutes:.1f} s "
                f"of CPU time a minute, with the network on {runs / frames:.0%} of "
                f"{frames / minutes:.0f} frames."
            )
    return True


def measure_bursts(context: LiveTestContext) -> bool:
    """Record in rain through each link, and compare the timestamps with the camera's."""
    seconds, results = context.seconds or 20, []
    with context.server.run_server(), context.publish_loop(SOAK_SIZES[0], FPS, is_rainy=True):
        for interval in BURST_INTERVALS:
            path = context.directory / f"{interval}.mkv"
            options = "--seconds", seconds - 0.5 / FPS, "--threads", 1
            with replace(context, burst_interval=interval).start_run(path, *options) as (runner, _):
                runner.wait()
            timestamps = probe_values(path, "packet=pts_time")
            max_error_ms = 1000 * np.abs(np.diff(timestamps) - 1 / FPS).max()
            print(
                f"Bursts every {interval} s: {len(timestamps)} of {seconds * FPS:.0f} frames "
                f"(goal: 98%), with intervals within {max_error_ms:.1f} ms of the camera's."
            )
            results.append(
                len(timestamps) >= 0.98 * seconds * FPS and max_error_ms < 1000 / FPS / 2
            )
    return all(results)


def probe_values(path: Path, entry: str) -> list[float]:
    """Return ffprobe's values of `entry` for the video in `path`."""
    options = "-v error -select_streams v -of default=noprint_wrappers=1:nokey=1 -show_entries"
    output = subprocess.check_output(["ffprobe", *options.split(), entry, path])
    return [*map(float, output.split())]


def measure_server_restart(context: LiveTestContext) -> bool:
    """Restart the server, which carries both the camera's stream and the result."""
    size, frames = SOAK_SIZES[0], list[np.ndarray]()
    with ExitStack() as stack:
        with context.server.run_server(), context.publish_loop(size, FPS, is_rainy=True):
            runner, port = stack.enter_context(context.start_run(context.server.get_url("clean")))
            _, *counts_before = get_resource_usage(runner)
        time.sleep(context.seconds or 10)
        restart_time = time.monotonic()
        with context.server.run_server(), context.publish_loop(size, FPS, is_rainy=True):
            wait_until(lambda: context.server.count_publications("clean"))
            publish_delay = time.monotonic() - restart_time
            with context.server.run_reader("clean", size, frames.append):
                wait_until(lambda: frames and not is_placeholder(frames[-1]))
            video_delay = time.monotonic() - restart_time
            (_, *counts_after), metrics = get_resource_usage(runner), fetch_metrics(port)
    print(
        f"The run published {publish_delay:.1f} s after the server's return. A reader had video "
        f"after {video_delay:.1f} s. Threads and files went from {counts_before} to {counts_after}."
    )
    return metrics["output_reconnections_total"] == metrics["reconnections_total"] == 1


def is_placeholder(frame: np.ndarray) -> bool:
    return cv2.norm(frame[0, 0] - np.array([0.0, 0, 128])) < 20


def measure_outage(context: LiveTestContext) -> bool:
    arrivals: list[float] = []
    placeholder_flags: list[bool] = []

    def record_arrival(frame: np.ndarray) -> None:
        arrivals.append(time.monotonic())
        placeholder_flags.append(is_placeholder(frame))

    first, second = SOAK_SIZES
    with context.server.run_server(), ExitStack() as stack:
        with context.publish_loop(first, FPS, is_rainy=True):
            stack.enter_context(context.start_run(context.server.get_url("clean")))
            reader = stack.enter_context(context.server.run_reader("clean", first, record_arrival))
            wait_until(lambda: len(arrivals) > FPS)
        time.sleep(context.seconds or 30)
        with context.publish_loop(second, FPS, is_rainy=True):
            reconnect_time = time.monotonic()
            wait_until(lambda: not placeholder_flags[-1] or reader.poll() is not None)
            delay, is_connected = time.monotonic() - reconnect_time, reader.poll() is None
    print(
        f"The reader {'stayed connected' if is_connected else 'was disconnected'}. "
        f"It received {sum(placeholder_flags)} placeholder frames, waited at most "
        f"{np.diff(arrivals).max():.1f} s for a frame, and received video {delay:.1f} s after "
        "the camera's return."
    )
    return is_connected


def get_resource_usage(runner: subprocess.Popen[bytes]) -> tuple[float, int, int]:
    """Return a process's resident memory in MB, thread count and open file count."""
    directory = Path(f"/proc/{runner.pid}")
    kilobytes = int((directory / "status").read_text().split("VmRSS:")[1].split()[0])
    threads, files = (len([*(directory / name).iterdir()]) for name in ("task", "fd"))
    return kilobytes * 1024e-6, threads, files


def run_soak_test(context: LiveTestContext) -> bool:
    """Publish and record through a cycle of camera exit, camera freeze and server restart.

    After each outage the camera switches its frame size, and between rainy and dry frames.
    """
    seconds = context.seconds or 1800
    period = min(SOAK_PERIOD_SECONDS, seconds / 4)
    samples: list[list[tuple[float, int, int]]] = []
    with ExitStack() as runs, ExitStack() as server, ExitStack() as camera:
        server.enter_context(context.server.run_server())
        camera_process = camera.enter_context(
            context.publish_loop(SOAK_SIZES[0], SOAK_FPS, is_rainy=True)
        )
        publisher, _ = runs.enter_context(context.start_run(context.server.get_url("clean")))
        recorder, _ = runs.enter_context(
            context.start_run(context.directory / "a.mkv", "--segment", period / 3)
        )
        start = time.monotonic()
        for cycle in range(1, round(seconds / period) + 1):
            time.sleep(max(start + cycle * period - time.monotonic(), 0))
            samples.append([get_resource_usage(publisher), get_resource_usage(recorder)])
            print(
                f"{time.monotonic() - start:.0f} s: {np.round(samples[-1], 1).tolist()}", flush=True
            )
            if cycle * period >= seconds:
                break
            if cycle % 3 == 2:
                camera_process.send_signal(signal.SIGSTOP)
            else:
                camera.close()
            if cycle % 3 == 0:
                server.close()
            time.sleep(period / 6)
            camera.close()
            if cycle % 3 == 0:
                server.enter_context(context.server.run_server())
            camera_process = camera.enter_context(
                context.publish_loop(SOAK_SIZES[cycle % 2], SOAK_FPS, cycle % 2 == 0)
            )
        wall_seconds = time.monotonic() - start
        recorder.terminate()
        publisher.terminate()
        statuses = recorder.wait(), publisher.wait()
    durations = [probe_values(path, "format=duration")[0] for path in context.directory.glob("a-*")]
    error = sum(durations) / wall_seconds - 1
    early, late = np.array(samples[1]), np.array(samples[-1])  # each after an outage
    for name, before, after in zip(("Publishing", "Recording"), early, late, strict=True):
        print(f"{name}: MB, threads and files went from {before.round(1)} to {after.round(1)}.")
    print(
        f"{len(durations)} segments last {sum(durations):.1f} s "
        f"of {wall_seconds:.1f}: {error:+.2%}."
    )
    return statuses == (0, 0) and abs(error) < 0.01 and bool((late <= 1.05 * early + 1).all())


def main() -> int:
    parts = {
        "latency": measure_latency,
        "cpu": measure_cpu_time,
        "bursts": measure_bursts,
        "outage": measure_outage,
        "restart": measure_server_restart,
        "soak": run_soak_test,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--bundle", type=Path, help="default: one of the shipped `video` model")
    parser.add_argument("--seconds", type=float, help="of each measurement, or of the outage")
    parser.add_argument("--burst-interval", type=float, metavar="SECONDS", help="of the link")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the runner")
    options = parser.parse_args()
    if options.burst_interval is None:
        options.burst_interval = 0 if options.part in ("latency", "cpu") else 1
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        bundle = (
            options.bundle
            or write_benchmark_bundle(load_model("video"), "video", directory / "b").directory
        )
        context = LiveTestContext(
            directory,
            bundle,
            RtspServer(directory),
            options.seconds,
            options.burst_interval,
            options.python,
        )
        return int(not parts[options.part](context))


if __name__ == "__main__":
    sys.exit(main())
