"""Compare the standalone models with the runner, and print Markdown tables.

    python scripts/measure_standalone.py CLIPS [--only image video stability speed]

CLIPS holds, at any depth, the footage that docs/video.md lists. The standalone models run in ONNX
Runtime and OpenVINO alone. The runner is `Derainer` on OpenVINO. All use one thread.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path

import cv2
import numpy as np
from lib import video_metrics
from lib.bundles import write_benchmark_bundle
from lib.doc_tables import format_markdown_table
from lib.video_metrics import Frames

from edge_derain import Derainer
from edge_derain.bundling.fixed_size import add_standalone_model
from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.runtime.checks.frame_sizes import tile_to_shape
from edge_derain.runtime.checks.standalone import compare_with_runner, run_like_standalone
from edge_derain.runtime.inference.standalone import (
    OnnxSession,
    get_standalone_file_name,
    run_standalone,
)
from edge_derain.runtime.inference.temporal.changes import rgb_to_luma
from edge_derain.runtime.media.video_reader import read_video

RUNTIMES = {"OpenVINO": OnnxSession.from_openvino, "ONNX Runtime": OnnxSession.from_onnxruntime}
# The index of each clip's first measured frame. Duplicate frames are kept.
FIXED_CAMERA_CLIPS = {
    "yard.mp4": 280,
    "window.gif": 0,
    "wall.gif": 0,
    "dark-wall.gif": 0,
    "night-street.mp4": 0,
}
FRAME_COUNT, TIMED_FRAME_COUNT, MAX_CROP = 16, 30, (360, 480)
FIGURES = [*product([(3, 8), (4, 12), (8, 24)], [(0, 0), (5, 0)])]  # (size, velocity)
# A result is too dark if its luma is this many levels below each of this many recent inputs.
DARK_THRESHOLD, DARK_WINDOW = 10, 8


@dataclass(frozen=True)
class Subject:
    """A model's runner, and its standalone form at any size."""

    name: str
    derain: Derainer

    def open_sessions(self, frame: np.ndarray) -> Iterator[tuple[str, OnnxSession]]:
        bundle, model = self.derain.bundle, self.derain.bundle.models[0]
        add_standalone_model(bundle, model, load_model(self.name), (frame.shape[1], len(frame)))
        content = bundle.read(get_standalone_file_name(model.kind))
        return ((runtime, open_session(content, 1)) for runtime, open_session in RUNTIMES.items())

    def run_stream(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (result.image for result in self.derain.stream(frames, 30, always_on=True))


def read_frames(clips: Path, name: str, start: int = 0, count: int | None = None) -> Frames:
    """Read the centre of a clip, at most MAX_CROP high and wide."""
    with read_video(next(clips.rglob(name))) as video:
        frames = islice(video, start, count and start + count)
        return np.stack([crop_centre(frame) for frame in frames])


def crop_centre(frame: np.ndarray) -> np.ndarray:
    top, left = np.subtract(frame.shape[:2], MAX_CROP).clip(min=0) // 2
    return frame[top : top + MAX_CROP[0], left : left + MAX_CROP[1]]


def stream_standalone(session: OnnxSession, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return (image for image, _ in run_standalone(session, frames))


def measure_image(subject: Subject, clips: Path) -> str:
    rows, rainy = [], read_frames(clips, "yard.mp4", FIXED_CAMERA_CLIPS["yard.mp4"], 1)[0]
    for width, height in (1280, 720), (333, 211):
        frames = [tile_to_shape(rainy, (height, width))]
        expected = run_like_standalone(subject.derain.image_model, frames)
        for runtime, session in subject.open_sessions(frames[0]):
            values = compare_with_runner([*run_standalone(session, frames)], expected).values()
            rows.append([f"{width}x{height}, {runtime}", *(f"{value:.3f}" for value in values)])
    titles = ["Image RMS difference", "Mean sigma ratio", "Mean sigma difference over mean"]
    return format_markdown_table([f"`{subject.name}`", *titles], rows)


def measure_video(subject: Subject, clips: Path) -> str:
    rows = []
    for name, start in FIXED_CAMERA_CLIPS.items():
        rainy = read_frames(clips, name, start, FRAME_COUNT)
        methods: dict[str, Callable[[Frames], Iterator[np.ndarray]]] = {
            "runner": subject.run_stream
        }
        methods |= {r: partial(stream_standalone, s) for r, s in subject.open_sessions(rainy[0])}
        for label, method in methods.items():
            rows.append([f"`{name}`, {label}", *score_method(method, rainy)])
    return format_markdown_table(["Clip", "Rain removed", "Small figures: mean, worst"], rows)


def score_method(method: Callable[[Frames], Iterator[np.ndarray]], rainy: Frames) -> list[str]:
    def derain(frames: Frames) -> Frames:
        return np.stack([*method(frames)])

    result = derain(rainy)
    retention = [
        video_metrics.compute_small_object_retention(derain, rainy, result, *figure)
        for figure in FIGURES
    ]
    removal = video_metrics.compute_rain_removal(rainy, result)
    return [f"{removal:.3f}", f"{np.mean(retention):.3f}, {min(retention):.3f}"]


def measure_stability(subject: Subject, clips: Path) -> str:
    frames = read_frames(clips, "yard.mp4")
    luma = np.stack([*map(rgb_to_luma, frames)])
    _, session = next(subject.open_sessions(frames[0]))
    rows = []
    for label, images in (
        ("Runner", subject.run_stream(frames)),
        ("Standalone", stream_standalone(session, frames)),
    ):
        counts = []
        for index, image in enumerate(images):
            darkest = luma[max(index - DARK_WINDOW + 1, 0) : index + 1].min(axis=0)
            counts.append(np.mean(cv2.subtract(darkest, rgb_to_luma(image)) > DARK_THRESHOLD))
        quarters = np.array_split(counts[DARK_WINDOW:], 4)
        rows.append([label, *(f"{1e6 * quarter.mean():.0f}" for quarter in quarters)])
    titles = ["Pixels per million that are too dark, by quarter of `yard.mp4`", *"1234"]
    return format_markdown_table(titles, rows)


def measure_speed(subject: Subject, clips: Path) -> str:
    """Time each method on the same frame in turn, in CPU time, sigma included."""
    clip = read_frames(clips, "yard.mp4", FIXED_CAMERA_CLIPS["yard.mp4"], TIMED_FRAME_COUNT)
    frames = [tile_to_shape(frame, (720, 1280)) for frame in clip]
    results = subject.derain.stream(frames, 30, always_on=True)
    methods: dict[str, Iterator[object]] = {"Runner": (result.sigma for result in results)}
    methods |= {
        r: run_standalone(session, frames) for r, session in subject.open_sessions(frames[0])
    }
    seconds = np.zeros((len(frames), len(methods)))
    for frame_seconds in seconds:
        for index, method in enumerate(methods.values()):
            start = time.process_time()
            next(method)
            frame_seconds[index] = time.process_time() - start
    medians = np.median(seconds, axis=0), np.median(seconds / seconds[:, :1], axis=0)
    rows = [
        [label, f"{1000 * duration:.0f}", f"{ratio:.2f}"]
        for label, duration, ratio in zip(methods, *medians, strict=True)
    ]
    return format_markdown_table(["At 1280x720", "CPU ms a frame", "Over the runner"], rows)


MEASUREMENTS = {
    "image": measure_image,
    "video": measure_video,
    "stability": measure_stability,
    "speed": measure_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path, metavar="CLIPS")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=[*MEASUREMENTS])
    parser.add_argument("--image-model", default="umffnet-t", help="a checkpoint or a name")
    parser.add_argument("--video-model", default="video", help="a checkpoint or a name")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    for title in options.only:
        name = options.image_model if title == "image" else options.video_model
        with tempfile.TemporaryDirectory() as directory:
            bundle = write_benchmark_bundle(load_model(name), Path(name).stem, Path(directory))
            subject = Subject(name, Derainer(bundle, "openvino", threads=1))
            print(MEASUREMENTS[title](subject, options.clips), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
