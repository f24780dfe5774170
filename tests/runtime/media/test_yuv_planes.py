"""Frames in planar YUV: their luma, and adding an RGB residual to their planes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain.runtime.media.colour import Colour, rgb_to_yuv420
from edge_derain.runtime.media.yuv import YuvPlanes

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
colours = st.builds(Colour, st.sampled_from([1, 6, 9]), is_full_range=st.booleans())
bit_depths = st.sampled_from([8, 10])


def make_random_planes(rng, bits, luma_range, chroma_range, chroma_shape=(4, 6)):
    dtype, step = np.uint8 if bits == 8 else np.uint16, 2 ** (bits - 8)
    luma = rng.integers(*np.multiply(luma_range, step), (8, 12), dtype)
    return [luma, *rng.integers(*np.multiply(chroma_range, step), (2, *chroma_shape), dtype)]


@seeded
@given(colours, bit_depths, st.integers(60, 225), st.sampled_from([(4, 6), (8, 6), (8, 12)]))
def test_residual_in_yuv_matches_residual_in_rgb(colour, bits, zero_point, chroma_shape):
    rng = np.random.default_rng(zero_point)
    planes = make_random_planes(rng, bits, (110, 170), (118, 138), chroma_shape)
    residual = (zero_point + rng.integers(-60, 30, (8, 12, 3))).astype(np.uint8)
    derained = YuvPlanes(planes, colour, bits, (residual, zero_point))
    expected = rgb_to_yuv420(derained.to_full_depth_rgb(), colour, bits)
    for plane, expected_plane in zip(derained.to_yuv420(), expected):
        assert np.abs(plane.astype(int) - expected_plane).max() <= 1 + (chroma_shape != (4, 6))


@seeded
@given(colours, bit_depths, st.integers(0, 255))
def test_zero_residual_keeps_every_sample(colour, bits, zero_point):
    planes = make_random_planes(np.random.default_rng(zero_point), bits, (0, 256), (0, 256))
    residual = np.full((8, 12, 3), zero_point, np.uint8), zero_point
    for plane, source in zip(YuvPlanes(planes, colour, bits, residual).to_yuv420(), planes):
        assert np.array_equal(plane, source)


def test_residual_does_not_darken_below_black():
    planes = [np.uint8([[30, 10]] * 2), *np.full((2, 1, 1), 128, np.uint8)]
    derained = YuvPlanes(planes, Colour(1), 8, (np.zeros((2, 2, 3), np.uint8), 100))
    assert derained.to_yuv420()[0][0].tolist() == [16, 10]


@seeded
@given(colours, bit_depths, st.integers(0, 255))
def test_with_result_reproduces_the_result_exactly(colour, bits, zero_point):
    rng = np.random.default_rng(zero_point)
    image = YuvPlanes(make_random_planes(rng, bits, (0, 256), (0, 256)), colour, bits)
    residual = rng.integers(256, size=image.shape) - zero_point
    derained = (image.to_rgb() + residual).clip(0, 255).astype(np.uint8)
    assert np.array_equal(image.with_result(derained).to_rgb(), derained)


def test_luma_is_the_y_plane_in_8_bits():
    planes = [np.uint16([[64, 940]] * 2), *np.full((2, 1, 1), 512, np.uint16)]
    assert YuvPlanes(planes, Colour(1), 10).to_luma()[0].tolist() == [16, 235]
