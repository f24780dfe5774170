"""The objects that are composited into test clips: their sizes, contrasts and velocities."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple, Tuple

import numpy as np

from edge_derain.runtime.checks.preservation import sprites
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO

FIGURE, LAMP, MARKING, VEHICLE = CONTRAST_METRICS = (
    "figure_contrast",
    "lamp_contrast",
    "marking_contrast",
    "vehicle_contrast",
)
CLIP_LENGTH = 8
APPEARANCE_INDEX = 4
# In a single image, a pale figure under 8 pixels wide is indistinguishable from a streak.
MIN_FIGURE_HEIGHTS = {IMAGE: 24, VIDEO: 12}

Contrast = Tuple[int, int, int]
_CONTRASTS = {
    "pale": (70, 70, 70),
    "white": (130, 130, 130),
    "dark": (-60, -60, -60),
    "yellow": (190, 175, 140),
    "red": (190, 20, 10),
}


class SceneObject(NamedTuple):
    metric: str
    group: str
    """Objects of one group are also averaged, which reveals a small but systematic loss."""
    description: str
    alpha: np.ndarray
    contrast: Contrast
    """The object's RGB colour minus the mean colour of the background around it."""
    velocity: tuple[float, float] = (0, 0)
    """(x, y) in pixels per frame."""
    first_index: int = 0
    """The index of the first frame that shows the object."""


def build_figures(kind: str) -> list[SceneObject]:
    """Return the figures for a model of this kind. Most are pale, because rain is."""
    # Velocities are in body heights per frame: walking is 0.04 at 25 frames a second, 0.17 at 5.
    motions = [
        ("standing", (0, 0), 0),
        ("appearing", (0, 0), APPEARANCE_INDEX),
        ("approaching", (0, 0.08), 0),
        ("slowly walking", (0.04, 0), 0),
        ("walking", (0.17, 0), 0),
        ("running", (0.35, 0), 0),
    ]
    if kind == VIDEO:
        appearances = [("pale", 12), ("pale", 18), ("pale", 27), ("white", 15), ("dark", 15)]
    else:
        motions = motions[:1] * 3
        appearances = [("pale", 24), ("pale", 30), ("white", 24), ("dark", 24)]
    return [
        SceneObject(
            FIGURE,
            action,
            f"a {colour} {action} figure {height} pixels tall",
            sprites.draw_figure(height),
            _CONTRASTS[colour],
            (x * height, y * height),
            first_index,
        )
        for (colour, height), (action, (x, y), first_index) in product(appearances, motions)
    ]


def build_object_sets(kind: str) -> list[list[SceneObject]]:
    """Return the objects of each built-in scene. Fast vehicles need a scene of their own."""
    if kind == VIDEO:
        lamps = [("yellow", 4), ("red", 6), ("yellow", 11)]
        markings = [(3, 16, 0), (3, 18, 8), (5, 22, 14)]
        # At 5 frames a second, one length per frame is about 80 km/h for a car.
        cars = [("white", 20, 0.6), ("pale", 20, 1.3), ("dark", 40, 0.6), ("white", 40, 1.3)]
        cars += [("white", 72, 0.6), ("pale", 72, 1.1)]
        return [
            [
                *build_figures(kind),
                *(_make_lamp(*lamp, index) for lamp in lamps for index in (0, APPEARANCE_INDEX)),
                *(_make_marking(*marking, speed) for marking in markings for speed in (0, 2)),
            ],
            [
                *(_make_car(*car) for car in cars),
                *(_make_motorcycle(colour, 24) for colour in ("white", "pale", "dark")),
            ],
        ]
    return [
        [
            *build_figures(kind),
            *(_make_lamp(*lamp) for lamp in [("yellow", 6), ("red", 8), ("yellow", 12)]),
            *(_make_marking(*marking) for marking in [(5, 16, 0), (5, 22, 8), (5, 22, 14)]),
            *(_make_car(*car) for car in [("white", 20), ("pale", 28), ("dark", 28)]),
        ]
    ]


def _make_lamp(colour: str, diameter: int, first_index: int = 0) -> SceneObject:
    action = " that switches on" if first_index else ""
    description = f"a {colour} lamp {diameter} pixels wide{action}"
    alpha = sprites.draw_lamp(diameter)
    return SceneObject(
        LAMP, "lamp", description, alpha, _CONTRASTS[colour], first_index=first_index
    )


def _make_marking(width: int, height: int, slant: int, speed: float = 0) -> SceneObject:
    """`speed` is in rows per frame, along the marking, as a camera in a vehicle sees it."""
    description = f"a {'moving ' if speed else ''}lane marking {width} pixels wide"
    alpha, velocity = sprites.draw_marking(width, height, slant), (-speed * slant / height, speed)
    return SceneObject(MARKING, "marking", description, alpha, _CONTRASTS["white"], velocity)


def _make_car(colour: str, length: int, lengths_per_frame: float = 0) -> SceneObject:
    speed = lengths_per_frame * length
    action = f" that moves {speed:.0f} pixels per frame" if speed else ""
    description = f"a {colour} car {length} pixels long{action}"
    alpha = sprites.draw_car(length)
    return SceneObject(VEHICLE, "car", description, alpha, _CONTRASTS[colour], (speed, 0))


def _make_motorcycle(colour: str, size: int) -> SceneObject:
    """It moves by more than its length, so no pixel shows it in two consecutive frames."""
    speed = 1.25 * size
    description = (
        f"a {colour} motorcycle {size} pixels long that moves {speed:.0f} pixels per frame"
    )
    alpha = sprites.draw_motorcycle(size)
    return SceneObject(VEHICLE, "motorcycle", description, alpha, _CONTRASTS[colour], (speed, 0))
