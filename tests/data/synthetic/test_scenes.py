import numpy as np
import pytest
from numpy.typing import NDArray

from edge_derain.data.synthetic import scenes
from edge_derain.data.synthetic.scenes import vary_scene

GREY = np.full((96, 96, 3), 110, np.uint8)


def make_scenes(photo: NDArray[np.uint8], count: int, seed: int = 0) -> list[NDArray[np.uint8]]:
    rng = np.random.default_rng(seed)
    return [vary_scene(photo, rng) for _ in range(count)]


@pytest.mark.parametrize("size", [(16, 16), (16, 131), (97, 17)])
def test_vary_scene_accepts_any_size_and_does_not_modify_input(size: tuple[int, int]) -> None:
    photo = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    original = photo.copy()
    for scene in make_scenes(photo, 200):
        assert scene.shape == photo.shape
        assert scene.dtype == np.uint8
        assert not np.shares_memory(scene, photo)
    assert np.array_equal(photo, original)


def test_vary_scene_is_deterministic_given_seed() -> None:
    assert np.array_equal(make_scenes(GREY, 40, seed=1), make_scenes(GREY, 40, seed=1))
    assert not np.array_equal(make_scenes(GREY, 40, seed=1), make_scenes(GREY, 40, seed=2))


def test_vary_scene_returns_some_photos_unchanged() -> None:
    assert 0.15 < np.mean([np.array_equal(scene, GREY) for scene in make_scenes(GREY, 300)]) < 0.35


@pytest.mark.parametrize(
    "draw_function", scenes.DRAW_FUNCTIONS, ids=lambda function: function.__name__
)
def test_draw_function_modifies_scene(draw_function: scenes.DrawFunction) -> None:
    rng = np.random.default_rng(0)
    canvases = [GREY.copy() for _ in range(20)]
    for canvas in canvases:
        draw_function(canvas, rng)
    assert np.mean([not np.array_equal(canvas, GREY) for canvas in canvases]) > 0.8


def test_draw_fence_produces_sharp_bright_and_dark_bars_of_widths_1_to_3() -> None:
    observed, rng = set(), np.random.default_rng(0)
    for _ in range(2500):
        scene = GREY.copy()
        scenes._draw_fence(scene, rng)
        green = scene[..., 1].astype(int)
        row = green[0]
        if len(set(row)) != 2 or not (green == row).all():
            continue
        edges = np.flatnonzero(np.diff(row))
        if len(edges) >= 6:
            first, second = np.diff(edges[:3])
            step = row[edges[0] + 1] - row[edges[0]]
            observed.add((min(first, second), (step > 0) == (first < second)))
    assert observed >= {(width, bright) for width in (1, 2, 3) for bright in (True, False)}
