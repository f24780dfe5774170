"""The clips that docs/video.md lists, and the methods that derain them."""

import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np

from edge_derain import Derained
from edge_derain.runtime.inference.bundle import IMAGE
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.media.image_reader import list_images_recursively, read_rgb
from edge_derain.runtime.media.video_reader import read_video
from lib import video_metrics
from lib.video_metrics import Frames

# File name: (first frame index, frame rate). Compositing pairs the two lists in this order.
FIXED_CAMERA_CLIPS = {"yard.mp4": (280, 30), "window.gif": (0, 33), "wall.gif": (0, 33)}
DRY_CLIPS = {"pedestrians.avi": (100, 10), "motorway.mp4": (100, 30), "dashcam.mp4": (100, 25)}
DENSE_RAIN_CLIPS = {"dark-wall.gif": (0, 33), "night-street.mp4": (0, 30)}
OTHER_RAINY_CLIPS = {"junction.mp4": (0, 25), "courtyard": (0, 30), "terrace": (0, 30)}
TRAFFIC_CLIPS = {"scooters-5fps.mp4": (0, 5)}
RAINY_CLIPS = FIXED_CAMERA_CLIPS | DENSE_RAIN_CLIPS | OTHER_RAINY_CLIPS
ALL_CLIPS = RAINY_CLIPS | DRY_CLIPS | TRAFFIC_CLIPS
FIXED_CAMERA_FRAME_COUNT, DRY_FRAME_COUNT = 16, 12
INFRARED_WINDOW, INFRARED_EXPOSURE = np.s_[:, :384, :512], 0.4
FILTERS = {"`tmedian`, 5 frames": "tmedian=radius=2", "`atadenoise`": "atadenoise"}
FILTER_PADDING = 4


@dataclass(frozen=True)
class Clip:
    frames: Frames
    frame_rate: float


@dataclass(frozen=True)
class Footage:
    directory: Path

    def read_clip(self, name: str, frame_count: int) -> Clip:
        """Read `frame_count` distinct frames, cropped to a multiple of 8 pixels."""
        start, frame_rate = ALL_CLIPS[name]
        with read_video(next(self.directory.rglob(name))) as video:
            distinct = (next(repeats) for _, repeats in groupby(islice(video, start, None), bytes))
            frames = np.stack([*islice(distinct, frame_count)])
        return Clip(
            frames[:, : frames.shape[1] // 8 * 8, : frames.shape[2] // 8 * 8].copy(), frame_rate
        )

    def read_whole_clip(self, name: str) -> Clip:
        path = next(self.directory.rglob(name))
        if path.is_dir():
            return Clip(_read_images(path), ALL_CLIPS[name][1])
        with read_video(path) as video:
            return Clip(np.stack([*video]), ALL_CLIPS[name][1])

    def read_fixed_camera_clips(self) -> list[Clip]:
        return [self.read_clip(name, FIXED_CAMERA_FRAME_COUNT) for name in FIXED_CAMERA_CLIPS]

    def iter_composited_clips(
        self, frame_count: int = DRY_FRAME_COUNT, clip_count: int = 3
    ) -> Iterator[tuple[Clip, Clip]]:
        """Yield each dry clip with real streaks composited onto it, and without them."""
        for fixed, name in islice(
            zip(self.read_fixed_camera_clips(), DRY_CLIPS, strict=True), clip_count
        ):
            dry = self.read_clip(name, frame_count)
            yield (
                Clip(video_metrics.composite_real_rain(fixed.frames, dry.frames), dry.frame_rate),
                dry,
            )

    def read_nturain(self, name: str, side: str) -> Clip:
        directory = next(self.directory.rglob(f"ntu-{name}")) / side
        return Clip(_read_images(directory, FIXED_CAMERA_FRAME_COUNT), 30)

    def make_infrared_clips(self) -> tuple[Clip, Clip]:
        """Return a dark, grey dry clip with an infrared camera's rain added, and without it."""
        dry = self.read_clip("pedestrians.avi", FIXED_CAMERA_FRAME_COUNT)
        grey = np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in dry.frames])
        dark = np.rint(INFRARED_EXPOSURE * grey[INFRARED_WINDOW])[..., None].repeat(3, axis=3)
        layers = _read_images(next(self.directory.rglob("night-layers")), len(dark))
        rainy = (dark + layers[INFRARED_WINDOW]).clip(max=255)
        return Clip(rainy.astype(np.uint8), dry.frame_rate), Clip(
            dark.astype(np.uint8), dry.frame_rate
        )


def _read_images(directory: Path, max_count: int | None = None) -> Frames:
    return np.stack([*map(read_rgb, list_images_recursively(directory)[:max_count])])


@dataclass(frozen=True)
class ModelMethod:
    derain: Derainer
    always_on: bool = False

    def iter_results(self, clip: Clip) -> Iterator[Derained]:
        always_on = self.always_on or self.derain.video_model.model.kind == IMAGE
        return self.derain.stream(clip.frames, clip.frame_rate, always_on)

    def __call__(self, clip: Clip) -> Frames:
        return np.stack([result.image for result in self.iter_results(clip)])


@dataclass(frozen=True)
class FilterMethod:
    graph: str

    def __call__(self, clip: Clip) -> Frames:
        """Filter `clip`, with reflection padding so that every frame has a full window."""
        frames = np.pad(clip.frames, [(FILTER_PADDING,) * 2, (0, 0), (0, 0), (0, 0)], "reflect")
        raw = ["-f", "rawvideo", "-pix_fmt", "rgb24"]
        command = ["ffmpeg", "-v", "error", *raw, "-s", "{2}x{1}".format(*frames.shape), "-i", "-"]
        command += ["-vf", f"format=gbrp,{self.graph}", "-fps_mode", "passthrough", *raw, "-"]
        completed = subprocess.run(
            command, input=frames.tobytes(), stdout=subprocess.PIPE, check=True
        )
        filtered = np.frombuffer(completed.stdout, np.uint8).reshape(-1, *frames.shape[1:])
        first = (len(filtered) - len(clip.frames)) // 2  # tmedian gives only whole windows
        return filtered[first : first + len(clip.frames)]


Method = Callable[[Clip], Frames]
