"""The inference API: takes frames, and returns derained frames with their uncertainty."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from edge_derain.runtime.inference.backends.base import Backend
from edge_derain.runtime.inference.backends.selection import open_backend
from edge_derain.runtime.inference.bundle import (
    FRAME,
    IMAGE,
    VIDEO,
    Artifact,
    Bundle,
    Model,
    choose_model,
)
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import LoadedModel
from edge_derain.runtime.inference.pixel_format import PixelFormat
from edge_derain.runtime.inference.site_calibration import SiteCalibration
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.temporal.rain_detector import measure_rain
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.temporal.withholding import apply_max_sigma, withhold_residual
from edge_derain.runtime.validation import (
    require_positive,
    require_positive_integers,
    translate_os_errors,
)


class Derainer:
    """Derains images and video with a bundle. Threads and streams may share one.

    The constructor reads and verifies the model files. A network is compiled on its first
    frame. `close()`, or the end of a `with` block, frees the networks.

    Args:
        bundle: A directory that `export` wrote.
        backend: "tensorrt", "onnxruntime-tensorrt", "openvino", "onnxruntime" or "litert". The
            default is the bundle's first choice that this machine has.
        threads: The default is every core that the process may use.
        model: The name or the kind of the one model to use for both images and video.
        precision: "int8", "fp16" or "fp32", if the bundle holds several.
        device: An OpenVINO device, such as "GPU" or "NPU". The default is the CPU.
        calibration: A file from `calibrate`, whose tables replace those of the model it is for.
        bgr: Whether colour frames and their results are in OpenCV's channel order.
        max_sigma: Pixels whose sigma is above this many intensity levels are left unchanged.
        max_tile_pixels: Larger frames are tiled. The default depends on the network's memory use.
        artifact: The one `Artifact` of `model` to load. By default the backend selects it.
    """

    @translate_os_errors()
    def __init__(
        self,
        bundle: str | Path | Bundle,
        backend: str | None = None,
        threads: int | None = None,
        *,
        model: str | Model | None = None,
        precision: str | None = None,
        device: str | None = None,
        calibration: str | Path | None = None,
        bgr: bool = False,
        max_sigma: float | None = None,
        max_tile_pixels: int | None = None,
        artifact: Artifact | None = None,
    ) -> None:
        require_positive_integers(threads=threads, max_tile_pixels=max_tile_pixels)
        require_positive(max_sigma=max_sigma)
        if not isinstance(bundle, Bundle):
            bundle = Bundle.open(self.find_bundle(bundle))
        self.bundle, self._bgr, self._max_sigma = bundle, bgr, max_sigma
        selected = [model] if isinstance(model, Model) else bundle.find_models(model)
        self.models: list[LoadedModel] = []
        """The loaded models, in the order of the manifest."""
        for selected_model in selected:
            opened = open_backend(
                bundle, selected_model, backend, precision, threads, device, artifact
            )
            backend = opened.name  # so that a fallback is logged only once
            self.models.append(LoadedModel(bundle, opened, max_tile_pixels))
        self.image_model = self.models[selected.index(choose_model(selected, IMAGE))]
        """The model that a call uses: the image model, or else the video model."""
        self.video_model = self.models[selected.index(choose_model(selected, VIDEO))]
        """The model that streams use: the video model, or else the image model."""
        self.calibration = None if calibration is None else self._load_site_calibration(calibration)

    @staticmethod
    def find_bundle(name: str | Path) -> Path:
        """Return the directory that the argument `bundle` refers to."""
        return Path(name)

    @property
    def backend(self) -> Backend:
        """The backend of `image_model`."""
        return self.image_model.backend

    @property
    def tables(self) -> Tables:
        """The uncertainty tables of `image_model`."""
        return self.image_model.tables

    def __call__(self, frame: np.ndarray, always_on: bool = False) -> Derained:
        """Derain one uint8 image, H x W x 3 or grey H x W. Calls are independent.

        An image in which no rain is detected is returned unchanged, unless `always_on` is set.
        """
        model = self.image_model
        if model.kind == VIDEO:
            caller = threading.current_thread()
            stream = Stream(model, always_on, self._bgr, caller, self._max_sigma)
            (result,) = stream.run_clip([frame])
            return result
        pixel_format = PixelFormat.from_frame(frame, self._bgr)
        image = pixel_format.to_rgb(frame)
        result = model.run({FRAME: image})
        if not always_on:
            measurement = measure_rain(image, result, is_single_image=True)
            result.rain = measurement.rain if measurement.indicates_rain else 0.0
            if not measurement.indicates_rain:
                withhold_residual(result, image, np.ones(image.shape[:2], np.uint8))
                result.is_pass_through = True
                return pixel_format.convert_result(result)
        apply_max_sigma(result, image, self._max_sigma)
        return pixel_format.convert_result(result)

    def stream(
        self, frames: Iterable[np.ndarray], frame_rate: float | None = None, always_on: bool = False
    ) -> Iterator[Derained]:
        """Derain consecutive frames, and yield one result for each, at most one frame behind.

        While no rain is detected, frames pass through unchanged and inference runs only at
        intervals, which are timed by `frame_rate`. With `always_on` every frame is derained.
        """
        require_positive(frame_rate=frame_rate)
        return _iter_results(self.open_stream(always_on), frames, frame_rate)

    def open_stream(self, always_on: bool = False) -> Stream:
        """Open a stream with its own history, for callers that push one frame at a time."""
        return Stream(self.video_model, always_on, self._bgr, max_sigma=self._max_sigma)

    def close(self) -> None:
        """Free the networks. Earlier results stay valid, and later frames raise `DerainError`."""
        for loaded in self.models:
            loaded.backend.close()

    def __enter__(self) -> Derainer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_site_calibration(self, path: str | Path) -> SiteCalibration:
        site = SiteCalibration.load(path)
        for loaded in self.models:
            if site.matches_model(self.bundle, loaded.model, loaded.backend.artifact):
                loaded.tables = site.tables
                return site
        raise site.make_mismatch_error(self.bundle)


def _iter_results(
    stream: Stream, frames: Iterable[np.ndarray], frame_rate: float | None
) -> Iterator[Derained]:
    for frame_index, frame in enumerate(frames):
        yield from stream.push(frame, frame_index / frame_rate if frame_rate else None)
    yield from stream.flush()
