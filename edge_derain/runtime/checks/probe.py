"""The evaluation pairs of a bundle: its own probe, or a user's pairs."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.checks.dataset.reading import Pair
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import PROBE, PROBE_IMAGES, Bundle, Model

REFERENCE_PAIR_COUNT = 3


class NamedPair(NamedTuple):
    name: str
    rainy: np.ndarray
    clean: np.ndarray


@dataclass(frozen=True)
class Probe:
    """The content of probe.json. See docs/formats.md."""

    description: str
    unfit: str | None
    """The reason to skip the calibration verdict on these pairs, if any."""
    pairs: int
    fitted_pictures: list[str]
    float_measures: dict[str, float]
    references: dict[str, dict[str, Any]]
    credits: dict[str, str]
    clips: list[int] | None = None
    """How many consecutive pairs each clip has. None means that they are single images."""
    real_rain: bool = False
    """Whether the pairs come from real footage."""
    stream_version: int = 1
    """The STREAM_VERSION that recorded the references. It affects only a video model's."""

    @classmethod
    def from_bundle(cls, bundle: Bundle, model: Model) -> Probe:
        """Read the probe of `model`."""
        return cls(**json.loads(bundle.read(model.get_file_path(PROBE))))

    def read_clips(self, bundle: Bundle, model: Model) -> Iterator[list[NamedPair]]:
        """Read the pairs, grouped into their clips."""
        pairs = self.read_pairs(bundle, model)
        return ([*islice(pairs, frame_count)] for frame_count in self.clips or [1] * self.pairs)

    def read_pairs(self, bundle: Bundle, model: Model) -> Iterator[NamedPair]:
        """Read the pairs of all clips, in order."""
        read_file = _open_probe_images(bundle, model)
        for index in range(self.pairs):
            names = get_pair_names(index)
            encoded = (np.frombuffer(read_file(name), np.uint8) for name in names)
            decoded: Any = (cv2.imdecode(content, cv2.IMREAD_COLOR) for content in encoded)
            yield NamedPair(names[0], *(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) for bgr in decoded))


def get_pair_names(index: int) -> list[str]:
    """Return the names of a pair's rainy and clean image within `PROBE_IMAGES`."""
    return [f"{side}/{index:02}.png" for side in ("rain", "clean")]


def _open_probe_images(bundle: Bundle, model: Model) -> Callable[[str], bytes]:
    """Return a function that reads an image by name. Bundle formats 1 and 2 have no archive."""
    archive_path = model.get_file_path(PROBE_IMAGES)
    if archive_path in bundle.hashes:
        return zipfile.ZipFile(io.BytesIO(bundle.read(archive_path))).read
    return lambda name: bundle.read(model.get_file_path(f"probe/{name}"))


def get_reference_path(artifact_format: str) -> str:
    """Return the model-relative file name of an artifact's outputs on the first pairs at export."""
    return f"probe/reference-{artifact_format}.npy"


def flatten_outputs(outputs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return images and their codes as one uint8 array with a row of five for each pixel."""
    return np.concatenate([np.dstack(maps).reshape(-1, 5) for maps in outputs])


def read_reference(bundle: Bundle, model: Model, artifact_format: str) -> np.ndarray:
    """Read an artifact's recorded outputs, in the form that `flatten_outputs` gives."""
    return np.load(
        io.BytesIO(bundle.read(model.get_file_path(get_reference_path(artifact_format))))
    )


def compute_output_differences(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Return the RMS differences of the images and of the codes, which share the last axis."""
    squares = (first.astype(np.float32) - second) ** 2
    parts = {"reference_image": squares[..., :3], "reference_codes": squares[..., 3:]}
    return {name: float(np.sqrt(part.mean())) for name, part in parts.items()}


def compute_image_hash(clean: np.ndarray) -> str:
    """Return a short hash that identifies a clean image regardless of its file name."""
    return compute_sha256(clean.tobytes())[:16]


class HeldOutClips:
    """A user's clips, without the pairs that the tables were fitted on, matched by content.

    Frames are read lazily, so exhaust each clip before requesting the next.
    """

    def __init__(self, clips: Iterable[Iterable[Pair]], fitted_hashes: Iterable[str]) -> None:
        self._clips, self._fitted_hashes = clips, set(fitted_hashes)
        self._kept_count = self.excluded_count = 0

    def __iter__(self) -> Iterator[Iterator[NamedPair]]:
        self._kept_count = self.excluded_count = 0
        yield from map(self._iter_held_out_pairs, self._clips)
        if not self._kept_count:
            raise DerainError(
                "The uncertainty was fitted on every one of these pairs, so they cannot evaluate "
                "it. Give other pairs."
            )

    def _iter_held_out_pairs(self, clip: Iterable[Pair]) -> Iterator[NamedPair]:
        for pair in clip:
            rainy, clean = pair.read()
            if compute_image_hash(clean) in self._fitted_hashes:
                self.excluded_count += 1
            else:
                self._kept_count += 1
                yield NamedPair(pair.rainy.name, rainy, clean)

    def describe(self) -> str:
        """Name the pairs that were read, for use in a sentence."""
        excluded_count = f" (without {self.excluded_count} that the tables were fitted on)"
        return f"the given pairs{excluded_count if self.excluded_count else ''}"
