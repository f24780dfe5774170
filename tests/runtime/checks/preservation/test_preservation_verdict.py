"""The metrics and the verdict, on filters whose damage is known."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain.bundling.limit_files import load_default_limits
from edge_derain.runtime.checks.limits import apply_limit_overrides
from edge_derain.runtime.checks.preservation.metrics import measure_preservation
from edge_derain.runtime.checks.preservation.objects import CONTRAST_METRICS
from edge_derain.runtime.checks.preservation.scenes import render_built_in_scenes
from edge_derain.runtime.checks.preservation.verdict import check_preservation, get_worst_case
from edge_derain.runtime.errors import DerainError

LIMITS = load_default_limits()
KINDS = "image", "video"


def measure_filter(kind, filter_scene):
    """`filter_scene(scene)` returns the results for that scene's inputs."""
    scenes = iter(render_built_in_scenes(kind))

    def run_clip(_):
        return [SimpleNamespace(image=image) for image in filter_scene(next(scenes))]

    return measure_preservation(lambda: SimpleNamespace(run_clip=run_clip), kind)


def get_clean_frames(scene):
    return [frame.image.copy() for frame in scene.clean_frames]


def make_object_eraser(keyword, weather="", retention=0.0):
    """Return a filter that removes all rain, and fades the objects that match `keyword`."""

    def erase_objects(scene):
        results = get_clean_frames(scene)
        for result, frame in zip(results, scene.clean_frames, strict=True):
            for index, box, contrast in frame.instances:
                if keyword in scene.objects[index].description and weather in scene.description:
                    result[box] = np.rint(frame.image[box] - (1 - retention) * contrast).clip(
                        0, 255
                    )
        return results

    return erase_objects


def get_failed_metrics(verdict):
    return {finding.name for finding in verdict.findings if finding.status == "fail"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("filter_scene", [get_clean_frames, lambda scene: scene.inputs])
def test_neither_removed_nor_remaining_rain_counts_as_loss(kind, filter_scene):
    preservation = measure_filter(kind, filter_scene)
    assert [preservation.metrics[name] for name in CONTRAST_METRICS] == [1, 1, 1, 1]
    assert preservation.metrics["damaged_pixels"] == 0
    assert check_preservation(preservation, LIMITS).status == "pass"


@settings(max_examples=10)
@given(retention=st.floats(0, 1))
def test_contrast_metrics_equal_retained_fraction(retention):
    metrics = measure_filter("image", make_object_eraser("", "without rain", retention)).metrics
    for name in *CONTRAST_METRICS, "mean_contrast":
        assert metrics[name] == pytest.approx(retention, abs=0.02)


@pytest.mark.parametrize("weather", ["in rain", "without rain"])
@pytest.mark.parametrize(
    ("kind", "keyword", "metric"),
    [
        ("video", "pale standing figure 12", "figure"),
        ("video", "pale walking figure 18", "figure"),
        ("video", "pale appearing figure 27", "figure"),
        ("video", "dark running figure", "figure"),
        ("video", "red lamp 6 pixels wide that switches on", "lamp"),
        ("video", "moving lane marking 3", "marking"),
        ("video", "white car 40", "vehicle"),
        ("video", "pale motorcycle", "vehicle"),
        ("image", "pale standing figure 24", "figure"),
        ("image", "red lamp", "lamp"),
        ("image", "lane marking", "marking"),
        ("image", "dark car", "vehicle"),
    ],
)
def test_verdict_fails_and_names_one_erased_object(kind, keyword, metric, weather):
    preservation = measure_filter(kind, make_object_eraser(keyword, weather))
    verdict = check_preservation(preservation, LIMITS)
    assert verdict.status == "fail" and f"{kind}_{metric}_contrast" in get_failed_metrics(verdict)
    case = get_worst_case(preservation, verdict)
    assert keyword in case.description and weather in case.description
    assert case.description in verdict.reason
    assert case.input.shape == case.result.shape == case.clean.shape == (64, 64, 3)
    assert cv2.absdiff(case.result, case.clean).max() > 30


def test_verdict_fails_on_systematic_fading_without_erasure():
    preservation = measure_filter("video", make_object_eraser("walking", "in rain", retention=0.7))
    assert get_failed_metrics(check_preservation(preservation, LIMITS)) == {"video_mean_contrast"}


def test_verdict_fails_on_temporal_median():
    def apply_temporal_median(scene):
        padded = [scene.inputs[0], *scene.inputs, scene.inputs[-1]]
        return [
            np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
            for a, b, c in zip(padded, padded[1:], padded[2:], strict=False)
        ]

    verdict = check_preservation(measure_filter("video", apply_temporal_median), LIMITS)
    assert {"video_figure_contrast", "video_vehicle_contrast"} <= get_failed_metrics(verdict)


@pytest.mark.parametrize("kind", KINDS)
def test_verdict_fails_on_damage_outside_objects(kind):
    def erase_thin_details(scene):
        kernel = np.ones((3, 3), np.uint8)
        results = [cv2.morphologyEx(image, cv2.MORPH_OPEN, kernel) for image in scene.inputs]
        for result, frame in zip(results, scene.clean_frames, strict=True):
            for instance in frame.instances:
                result[instance.box] = frame.image[instance.box]
        return results

    preservation = measure_filter(kind, erase_thin_details)
    verdict = check_preservation(preservation, LIMITS)
    assert get_failed_metrics(verdict) == {f"{kind}_dry_psnr", f"{kind}_damaged_pixels"}
    assert "region, by day without rain" in get_worst_case(preservation, verdict).description


@pytest.mark.parametrize("kind", KINDS)
def test_built_in_scenes_score_every_object(kind):
    for scene in render_built_in_scenes(kind):
        frames = scene.clean_frames[1:-1] or scene.clean_frames
        counts = np.bincount([index for frame in frames for index, _, _ in frame.instances])
        assert len(counts) == len(scene.objects) and counts.min() >= min(3, len(frames))


def test_contrast_limits_reject_percentages():
    with pytest.raises(DerainError, match=r"For 90%, write 0\.9"):
        apply_limit_overrides(LIMITS, ["video_figure_contrast=90:"])


@pytest.mark.parametrize(
    ("override", "retention", "status"),
    [(":", 0.1, "not judged"), ("0.05:", 0.1, "not judged"), ("0.5:", 0.55, "pass")],
)
def test_lowered_limits_never_pass_erased_object(override, retention, status):
    preservation = measure_filter("image", make_object_eraser("dark car", retention=retention))
    overrides = f"image_vehicle_contrast={override}", "image_mean_contrast=:"
    overrides += "image_dry_psnr=:", "image_damaged_pixels=:"
    verdict = check_preservation(preservation, apply_limit_overrides(LIMITS, overrides))
    assert verdict.status == status
    assert ("The worst case is a dark car" in verdict.reason) == (status == "not judged")


def test_bundle_without_limits_names_erased_object_and_applies_user_limit():
    preservation = measure_filter("image", make_object_eraser("dark car"))
    verdict = check_preservation(preservation, {})
    assert {verdict.status, *(finding.status for finding in verdict.findings)} == {"not judged"}
    assert "a dark car" in verdict.reason and "Export it again" in verdict.reason

    name = "image_vehicle_contrast"
    verdict = check_preservation(preservation, {name: LIMITS[name]})
    assert verdict.status == "fail" and get_failed_metrics(verdict) == {name}
