"""Preservation metrics: the contrast that objects retain, and the damage to rain-free scenes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Iterable, Iterator, NamedTuple

import cv2
import numpy as np

from edge_derain.runtime.checks.preservation.compositing import Box, Instance
from edge_derain.runtime.checks.preservation.objects import CONTRAST_METRICS
from edge_derain.runtime.checks.preservation.scenes import Scene, render_built_in_scenes
from edge_derain.runtime.checks.scoring import StreamFactory
from edge_derain.runtime.inference.temporal.changes import rgb_to_luma
from edge_derain.runtime.inference.temporal.stream import Stream

MEAN_CONTRAST = "mean_contrast"
DRY_PSNR, DAMAGED_PIXELS = "dry_psnr", "damaged_pixels"
METRIC_NAMES = MEAN_CONTRAST, *CONTRAST_METRICS, DRY_PSNR, DAMAGED_PIXELS
DAMAGE_THRESHOLD = 20  # luma levels
CROP_SIDE = 64
# An object's contrast is the mean over this many frames, its worst. A single frame would measure
# chance, since one streak can cover most of a small object.
_WORST_FRAME_COUNT = 3


class WorstCase(NamedTuple):
    """Crops around an object or a damaged region: uint8 RGB, at most CROP_SIDE pixels a side."""

    description: str
    input: np.ndarray
    result: np.ndarray
    clean: np.ndarray


@dataclass(frozen=True)
class Preservation:
    """Each metric's worst value over some scenes, and the case that has that value."""

    kind: str
    metrics: dict[str, float]
    worst_cases: dict[str, WorstCase] = field(compare=False, repr=False)

    def merge_with(self, other: Preservation) -> Preservation:
        """Return the result over the scenes of both."""
        measurements = (
            _Measurement(metric, value, each.worst_cases[metric])
            for each in (self, other)
            for metric, value in each.metrics.items()
        )
        return _select_worst(self.kind, measurements)

    def format_summary(self) -> str:
        contrasts = ", ".join(
            f"{name.partition('_')[0]}s {self.metrics[name]:.2f}" for name in CONTRAST_METRICS
        )
        return (
            f"lowest contrast retained: {contrasts}; "
            f"rain-free scenes: {self.metrics[DRY_PSNR]:.1f} dB, "
            f"{self.metrics[DAMAGED_PIXELS]:.0f} damaged pixels per million"
        )


class _Frame(NamedTuple):
    input: np.ndarray
    result: np.ndarray
    clean: np.ndarray
    instances: list[Instance]


class _Measurement(NamedTuple):
    metric: str
    value: float
    case: WorstCase


def measure_preservation(open_stream: StreamFactory, kind: str) -> Preservation:
    """Measure a model on the built-in scenes. `open_stream` must return an always-on stream."""
    return measure_scenes(open_stream, kind, render_built_in_scenes(kind))


def measure_scenes(open_stream: StreamFactory, kind: str, scenes: Iterable[Scene]) -> Preservation:
    """Derain each scene in a new stream. A metric that no scene covers is absent."""
    return _select_worst(
        kind, (m for scene in scenes for m in _measure_scene(open_stream(), scene))
    )


def _select_worst(kind: str, measurements: Iterable[_Measurement]) -> Preservation:
    preservation = Preservation(kind, {}, {})
    for metric, value, case in measurements:
        previous = preservation.metrics.get(metric)
        if previous is None or (value > previous if metric == DAMAGED_PIXELS else value < previous):
            preservation.metrics[metric], preservation.worst_cases[metric] = value, case
    return preservation


def _measure_scene(stream: Stream, scene: Scene) -> Iterator[_Measurement]:
    results = stream.run_clip(scene.inputs)
    frames = [
        _Frame(image, result.image, *composite)
        for image, result, composite in zip(scene.inputs, results, scene.clean_frames)
    ]
    # The first and last frames of a video lack a neighbour, unlike all the others of a stream.
    frames = frames[1:-1] or frames
    yield from _measure_objects(frames, scene)
    if scene.is_rain_free:
        yield from _measure_damage(frames, scene)


def _measure_objects(frames: list[_Frame], scene: Scene) -> Iterator[_Measurement]:
    samples_by_object = defaultdict(list)
    for frame in frames:
        for instance in frame.instances:
            retention = _compute_retention(frame, instance)
            samples_by_object[instance.object_index].append((retention, frame, instance.box))
    objects_by_group = defaultdict(list)
    for object_index, samples in samples_by_object.items():
        samples.sort(key=lambda sample: sample[0])
        scene_object, (_, frame, box) = scene.objects[object_index], samples[0]
        retentions = [retention for retention, _, _ in samples]
        case = _crop_case(f"{scene_object.description}, {scene.description}", frame, box)
        yield _Measurement(scene_object.metric, fmean(retentions[:_WORST_FRAME_COUNT]), case)
        objects_by_group[scene_object.group].append((fmean(retentions), case))
    for members in objects_by_group.values():
        _, case = min(members, key=lambda member: member[0])
        yield _Measurement(MEAN_CONTRAST, fmean(value for value, _ in members), case)


def _compute_retention(frame: _Frame, instance: Instance) -> float:
    """Return the fraction of an object's contrast that the result retains, from 0 to 1.

    Only a change toward the background is a loss. Rain brightens, so a pale object is compared with
    the clean frame and a dark one with the input: neither remaining nor removed rain counts.
    """
    _, box, contrast = instance
    result = frame.result[box].astype(np.float32)
    loss = np.where(contrast > 0, frame.clean[box] - result, result - frame.input[box])
    magnitude = np.abs(contrast)
    return float(1 - loss.clip(0, magnitude).sum() / max(magnitude.sum(), 1))


def _measure_damage(frames: list[_Frame], scene: Scene) -> Iterator[_Measurement]:
    changes = [cv2.absdiff(rgb_to_luma(f.result), rgb_to_luma(f.clean)) for f in frames]
    peaks = [cv2.minMaxLoc(cv2.blur(change.astype(np.float32), (9, 9))) for change in changes]
    index = int(np.argmax([maximum for _, maximum, _, _ in peaks]))
    x, y = peaks[index][3]
    description = f"the most changed region, {scene.description}"
    case = _crop_case(description, frames[index], np.s_[y : y + 1, x : x + 1])
    squared_error = sum(cv2.norm(frame.result, frame.clean, cv2.NORM_L2SQR) for frame in frames)
    peak_power = 255**2 * sum(frame.clean.size for frame in frames)
    yield _Measurement(DRY_PSNR, float(10 * np.log10(peak_power / max(squared_error, 1))), case)
    yield _Measurement(
        DAMAGED_PIXELS, float(1e6 * np.mean(np.array(changes) > DAMAGE_THRESHOLD)), case
    )


def _crop_case(description: str, frame: _Frame, box: Box) -> WorstCase:
    top, left = (
        max(min((span.start + span.stop - CROP_SIDE) // 2, length - CROP_SIDE), 0)
        for span, length in zip(box, frame.clean.shape)
    )
    crop = np.s_[top : top + CROP_SIDE, left : left + CROP_SIDE]
    return WorstCase(description, *(image[crop].copy() for image in frame[:3]))
