"""A bundle with an image model and a video model."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.site_calibration import SiteCalibration, get_checkpoint_sha256


@pytest.fixture
def bundle(export_bundle):
    return export_bundle("x86", "realtime", "video")


def derain_clip(derainer, frames):
    return np.array([result.image for result in derainer.stream(frames, always_on=True)])


def test_derainer_selects_model_by_input_kind(bundle, clip):
    both, image, video = (Derainer(bundle, model=name) for name in (None, "realtime", "video"))
    np.testing.assert_array_equal(both(clip[0]).image, image(clip[0]).image)
    np.testing.assert_array_equal(derain_clip(both, clip), derain_clip(video, clip))
    assert not np.array_equal(derain_clip(both, clip), derain_clip(image, clip))


def test_derainer_with_one_model_handles_images_and_streams(bundle, clip):
    image, video = (Derainer(bundle, model=kind) for kind in ("image", "video"))
    results = [image(frame, always_on=True) for frame in clip]
    np.testing.assert_array_equal(derain_clip(image, clip), [result.image for result in results])
    single_frame = video(clip[0], always_on=True).image
    np.testing.assert_array_equal([single_frame], derain_clip(video, clip[:1]))
    assert np.isnan(results[0].rain) and image(clip[0]).rain >= 0


def test_bundle_selects_video_model_by_kind_not_name(bundle):
    opened = Bundle.open(bundle)
    names = {"image": "video", "video": "site"}
    renamed = replace(opened, models=[replace(m, name=names[m.kind]) for m in opened.models])
    assert Derainer(renamed).video_model.model.name == "site"


def test_site_calibration_affects_only_its_model(bundle, clip, tmp_path):
    plain, site = Derainer(bundle), tmp_path / "site.npz"
    loaded = plain.video_model
    wide = replace(loaded.tables, sigma=2 * loaded.tables.sigma)
    checkpoint_sha256 = get_checkpoint_sha256(loaded.bundle, loaded.model)
    SiteCalibration("video", checkpoint_sha256, "int8", wide, frozenset()).save(site)
    calibrated = Derainer(bundle, calibration=site)
    np.testing.assert_array_equal(calibrated(clip[0]).sigma, plain(clip[0]).sigma)
    for result, expected in zip(calibrated.stream(clip), plain.stream(clip), strict=True):
        np.testing.assert_equal((result.image, result.sigma), (expected.image, 2 * expected.sigma))
    with pytest.raises(DerainError, match="was made for video"):
        Derainer(bundle, model="image", calibration=site)


def test_derainer_compiles_only_model_in_use(bundle, clip, compiled_cache_directory):
    derainer = Derainer(bundle)
    assert not compiled_cache_directory.exists()
    derain_clip(derainer, clip)
    assert len([*(compiled_cache_directory / "openvino").iterdir()]) == 1


def test_derainer_reports_corrupt_model_on_construction(bundle, clip, tmp_path):
    bundle_copy = shutil.copytree(bundle, tmp_path / "bundle")
    (bundle_copy / "video/model-int8.bin").write_bytes(b"")
    with pytest.raises(DerainError, match=r"video/model-int8\.bin has changed"):
        Derainer(bundle_copy)
    assert Derainer(bundle_copy, model="image")(clip[0]).image.shape == clip[0].shape


def test_derainer_runs_after_bundle_is_deleted(bundle, clip, tmp_path):
    derainer = Derainer(shutil.copytree(bundle, tmp_path / "bundle"))
    shutil.rmtree(tmp_path / "bundle")
    *_, last = derainer.stream(clip, always_on=True)
    *_, expected = Derainer(bundle).stream(clip, always_on=True)
    np.testing.assert_equal((last.image, last.sigma), (expected.image, expected.sigma))


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_streams_in_threads_are_independent(bundle, clip, backend):
    derainer = Derainer(bundle, backend, threads=1)
    clips = clip, clip[::-1], [frame[:64] for frame in clip]
    expected = [derain_clip(derainer, frames) for frames in clips]
    with ThreadPoolExecutor(3) as threads:
        np.testing.assert_equal(
            [*threads.map(lambda frames: derain_clip(derainer, frames), clips)], expected
        )


def test_stream_accepts_size_and_pixel_format_changes(bundle, clip):
    frames = [*clip[:2], clip[2][..., 0], clip[3][:50, :, :1], clip[4][:1, :1]]
    results = Derainer(bundle, "onnxruntime").stream(frames)
    assert [result.image.shape for result in results] == [frame.shape for frame in frames]


def test_stream_remains_usable_after_invalid_frame(bundle, clip):
    derainer = Derainer(bundle, "onnxruntime")
    stream = derainer.open_stream(always_on=True)
    results = stream.push(clip[0])
    with pytest.raises(DerainError, match="float64"):
        stream.push(clip[1] / 255)
    results += stream.push(clip[1]) + stream.flush()
    np.testing.assert_array_equal(
        [result.image for result in results], derain_clip(derainer, clip[:2])
    )


def test_tiled_stream_matches_untiled(bundle, clip):
    frames = [np.tile(frame, (4, 3, 1)) for frame in clip]
    untiled, tiled = (
        derain_clip(Derainer(bundle, "onnxruntime", max_tile_pixels=pixels), frames)
        for pixels in (None, 80_000)
    )
    assert np.abs(untiled - np.array(frames, int)).mean() > 0.2
    assert np.abs(untiled - tiled.astype(int)).mean() < 0.01
