import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain import Derainer, DerainError
from edge_derain.runtime.benchmark.frames import iter_rainy_frames
from edge_derain.runtime.inference.bundle import Model
from edge_derain.runtime.inference.tiling import (
    BLEND_WIDTH,
    MIN_TILE_PIXELS,
    choose_tile_shape,
    compute_max_tile_pixels,
    run_tiled,
)

LARGE_PIXEL_BUDGET = 2_000_000


def make_model(multiple=4, margin=32, fixed_side=None):
    return Model("test", "test", multiple, margin, [], fixed_side)


class LocalNetwork:
    """A fake network with a receptive field of `tile_margin`, a stride and reused buffers."""

    def __init__(self, model):
        self.model, self.shapes, self._buffers = model, [], {}

    def __call__(self, inputs):
        tile, other = inputs["frame"], inputs["other"]
        assert other.flags.c_contiguous and other.shape == (*tile.shape[:2], 1)
        multiple, kernel_size = self.model.size_multiple, 2 * self.model.tile_margin + 1
        assert tile.flags.c_contiguous and tile.shape[0] % multiple == tile.shape[1] % multiple == 0
        self.shapes.append(tile.shape[:2])
        sums = cv2.boxFilter(tile, cv2.CV_32S, (kernel_size, kernel_size), None, (-1, -1), False, 0)
        phase = np.indices(tile.shape[:2]).sum(axis=0) % multiple
        residual = self._buffers.setdefault(tile.shape, np.empty_like(tile))
        residual[...] = sums + 31 * phase[..., None] + other
        return {"residual": residual, "codes": residual[..., :2]}


def run_in_tiles(network, frame, model, max_pixels):
    inputs = {"frame": frame, "other": frame[::-1, ::-1, :1]}
    return [*run_tiled(network, inputs, model, max_pixels).values()]


def make_noise_frame(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


sides = st.integers(1, 8) | st.integers(60, 400)
multiples, margins = st.sampled_from([1, 4, 16]), st.integers(0, 12)


@given(sides, sides, multiples, margins, st.integers(1, 30_000))
def test_tiled_output_of_local_network_equals_untiled(height, width, multiple, margin, pixels):
    model, frame = make_model(multiple, margin), make_noise_frame(height, width)
    network = LocalNetwork(model)
    tiled = run_in_tiles(network, frame, model, pixels)
    untiled = run_in_tiles(LocalNetwork(model), frame, model, LARGE_PIXEL_BUDGET)
    assert len(set(network.shapes)) == 1
    assert [m.shape for m in tiled] == [(height, width, 3), (height, width, 2)]
    assert all(map(np.array_equal, tiled, untiled, strict=True))


@settings(max_examples=50)
@given(sides, sides, multiples, margins, st.sampled_from([96, 128]))
def test_tiling_gives_fixed_size_model_only_that_size(height, width, multiple, margin, side):
    model, frame = make_model(multiple, margin, side), make_noise_frame(height, width)
    network, dynamic_model = LocalNetwork(model), make_model(multiple, margin)
    tiled, _ = run_in_tiles(network, frame, model, LARGE_PIXEL_BUDGET)
    untiled, _ = run_in_tiles(LocalNetwork(dynamic_model), frame, dynamic_model, LARGE_PIXEL_BUDGET)
    assert set(network.shapes) == {(side, side)}
    # A side shorter than the tile is padded further than the whole frame's.
    comparable_region = tuple(slice(max(n - margin, 0) if n < side else n) for n in (height, width))
    assert np.array_equal(tiled[comparable_region], untiled[comparable_region])


def test_tiling_rejects_fixed_side_too_small_to_overlap():
    with pytest.raises(DerainError, match="only 64 pixels"):
        choose_tile_shape(65, 64, make_model(fixed_side=64), LARGE_PIXEL_BUDGET)


@given(st.integers(1, 200) | st.integers(1, 20_000), st.integers(1, 10**6), st.booleans())
def test_tile_shape_is_within_pixel_budget(short, long, is_upright):
    size = (long, short) if is_upright else (short, long)
    height, width = choose_tile_shape(*size, make_model(), MIN_TILE_PIXELS)
    assert height * width <= MIN_TILE_PIXELS


@pytest.mark.parametrize(
    ("model", "target", "backend", "untiled_height"),
    [
        ("realtime", "x86", "openvino", 1080),
        ("realtime", "x86", "onnxruntime", 1080),
        ("realtime", "arm", "litert", 1080),
        ("umffnet-t", "x86", "openvino", 1080),
        ("umffnet-t", "arm", "litert", 720),
    ],
)
def test_tiling_overhead_is_low_for_video(export_bundle, model, target, backend, untiled_height):
    derainer = Derainer(export_bundle(target, model), backend)

    def compute_work_at_height(height):
        size = height, height * 16 // 9
        max_tile_pixels = compute_max_tile_pixels(
            size[0] * size[1], derainer.backend.bytes_per_pixel
        )
        return compute_relative_work(*size, derainer.image_model.model, max_tile_pixels)

    assert compute_work_at_height(untiled_height) == 1
    assert compute_work_at_height(2160) < 1.15


def test_tiling_uses_smaller_tiles_for_photos_with_low_overhead():
    max_tile_pixels = compute_max_tile_pixels(3000 * 4000, bytes_per_pixel=1000)
    assert max_tile_pixels < compute_max_tile_pixels(3840 * 2160, bytes_per_pixel=1000) / 2
    for size in (3000, 4000), (1600, 6000):
        assert 1 < compute_relative_work(*size, make_model(), max_tile_pixels) < 1.6


def compute_relative_work(height, width, model, max_pixels):
    pixel_counts = []

    def run_network(inputs):
        tile = inputs["frame"]
        pixel_counts.append(tile[..., 0].size)
        return inputs

    run_in_tiles(run_network, np.zeros((height, width, 3), np.uint8), model, max_pixels)
    return sum(pixel_counts) / (height * width)


def test_tiling_blends_seams_smoothly():
    levels = iter([100, 100 + BLEND_WIDTH, 100 + BLEND_WIDTH, 100] * 100)

    def run_network(inputs):
        tile = inputs["frame"]
        flat = np.full_like(tile, next(levels))
        return {"residual": flat, "codes": flat[..., :2]}

    residual, _ = run_in_tiles(run_network, make_noise_frame(500, 700), make_model(), 200 * 200)
    assert np.ptp(residual) == BLEND_WIDTH
    assert max(np.abs(np.diff(residual.astype(int), axis=axis)).max() for axis in (0, 1)) == 1


def test_tiled_output_of_distilled_model_matches_untiled(export_bundle):
    clean = np.tile(skimage.data.astronaut()[100:196, 100:228], (3, 3, 1))[:-1, :-3]
    frame = next(iter_rainy_frames(clean, is_moving=False))
    untiled = Derainer(export_bundle(), threads=1)(frame)
    tiled = Derainer(export_bundle(), threads=1, max_tile_pixels=256 * 256)(frame)
    assert not np.array_equal(untiled.image, frame)
    # Not exactly, since its attention sees each tile's own mean.
    assert cv2.PSNR(tiled.image, untiled.image) > 55
    assert cv2.PSNR(tiled.image, clean) == pytest.approx(cv2.PSNR(untiled.image, clean), abs=0.05)
    assert np.abs(tiled.sigma - untiled.sigma).mean() < 0.05 * untiled.sigma.mean()


def test_tile_means_approximate_frame_mean():
    frame, means = np.zeros((1200, 500, 3), np.uint8), []
    frame[:600] = 200

    def run_network(inputs):
        tile = inputs["frame"]
        means.append(tile.mean())
        return inputs

    residual, _ = run_in_tiles(run_network, frame, make_model(), 100_000)
    assert np.array_equal(residual, frame)
    assert len(means) > 4 and np.abs(np.array(means) - 100).max() < 25


def test_tile_means_of_tall_frame_equal_frame_mean():
    frame, means = np.zeros((1800, 1200, 3), np.uint8), []
    frame[:, :600] = 200

    def run_network(inputs):
        means.append(inputs["frame"].mean())
        return inputs

    residual, _ = run_in_tiles(run_network, frame, make_model(), 1_300_000)
    assert np.array_equal(residual, frame)
    assert means == [100, 100]
