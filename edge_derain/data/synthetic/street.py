"""Hard negatives from street scenes: small, bright objects that resemble rain, such as people."""

from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike

from edge_derain.data.synthetic.distributions import (
    LogUniform,
    Uniform,
    sample_bernoulli,
    sample_categorical,
)
from edge_derain.data.synthetic.drawing import (
    UNIT_CIRCLE,
    UNIT_SQUARE,
    Colour,
    Points,
    draw_paths,
    fill_polygons,
    sample_colour,
    sample_point,
)

PEDESTRIAN_HEIGHT = LogUniform(5, 30)
PEDESTRIAN_ASPECT_RATIO = LogUniform(1.3, 5.0)
PEDESTRIAN_SHAPES = {"box": 0.48, "person": 0.4, "oval": 0.12}
TRANSLUCENT_PROBABILITY = 0.4
TRANSLUCENT_LEVELS = LogUniform(25, 130)

ASPHALT_LEVEL = Uniform(35, 150)
MARKING_CONTRAST = LogUniform(45, 190)
MARKING_WIDTH = LogUniform(0.008, 0.06)  # in camera heights
LANE_WIDTH = LogUniform(0.15, 1.1)
DASH_PERIOD = LogUniform(0.15, 0.9)  # in distances to the nearest visible ground
DASH_FRACTION = Uniform(0.25, 0.6)

LIGHT_RADIUS = LogUniform(0.4, 4.0)
LIGHT_GLOW = LogUniform(1.0, 5.0)


@dataclass(frozen=True)
class Pedestrian:
    """A distant person or animal, as a few convex parts around the origin."""

    parts: tuple[Points, ...]
    colour: Colour
    translucent: bool
    """Blend additively, like an object that is smaller than the lens can resolve."""
    smooth: bool

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Pedestrian:
        height = PEDESTRIAN_HEIGHT.sample(rng)
        size = np.array([max(height / PEDESTRIAN_ASPECT_RATIO.sample(rng), 2) - 1, height - 1])
        box, stride = UNIT_SQUARE - 0.5, rng.uniform(0, 0.5)
        leg = np.array([(-0.15, 0), (0.15, 0), (0.1, 0.5), (-0.1, 0.5)])
        swing = leg[:, 1:] * (stride, 0) + (0.25, 0)
        head, body = UNIT_CIRCLE * (0.25, 0.08) - (0, 0.42), box * (1, 0.4) - (0, 0.12)
        person = head, body, leg + swing, leg - swing
        parts = {"box": (box,), "oval": (UNIT_CIRCLE / 2,), "person": person}
        translucent = sample_bernoulli(rng, TRANSLUCENT_PROBABILITY)
        colour = (TRANSLUCENT_LEVELS.sample(rng),) * 3 if translucent else sample_colour(rng)
        shape = sample_categorical(rng, PEDESTRIAN_SHAPES)
        return cls(
            tuple(p * size for p in parts[shape]), colour, translucent, sample_bernoulli(rng, 0.5)
        )

    def draw(self, scene: MatLike, centre: Points) -> None:
        layer = np.zeros_like(scene) if self.translucent else scene
        origin = centre if self.smooth else centre.round()
        fill_polygons(
            layer, (part + origin for part in self.parts), self.colour, smooth=self.smooth
        )
        if self.translucent:
            cv2.add(scene, layer, dst=scene)


def draw_pedestrians(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw distant people. Each covers so few pixels that many are needed to affect the loss."""
    pedestrian, are_identical = Pedestrian.sample(rng), sample_bernoulli(rng, 0.4)
    for _ in range(rng.integers(8, 70)):
        (pedestrian if are_identical else Pedestrian.sample(rng)).draw(
            scene, sample_point(scene, rng)
        )


def draw_road(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw a road in perspective, whose lane dashes are bright, short and slanted like streaks."""
    height, width = scene.shape[:2]
    vanishing = np.array([rng.uniform(-0.3, 1.3) * width, rng.uniform(-1.0, 0.45) * height])
    nearest = (height - vanishing[1]) * rng.uniform(1, 2)
    level, lane_width = ASPHALT_LEVEL.sample(rng), LANE_WIDTH.sample(rng)

    def project_rectangle(left: float, strip_width: float, near: float, length: float) -> Points:
        lateral, depth = (UNIT_SQUARE * (strip_width, length) + (left, near)).T
        return vanishing + nearest * np.column_stack([lateral, np.ones(4)]) / depth[:, None]

    lane_count = int(rng.integers(3, 9))
    left = (width / 2 - vanishing[0]) / nearest - lane_width * rng.uniform(0.3, 0.7) * lane_count
    if sample_bernoulli(rng, 0.75):
        paved = scene.copy()
        asphalt = tuple(rng.normal(level, 3, 3).tolist())
        fill_polygons(
            paved,
            [project_rectangle(left - 0.1, lane_count * lane_width + 0.2, 1, 60)],
            asphalt,
            smooth=True,
        )
        grain = sample_categorical(rng, {0.0: 0.5, 0.12: 0.5})
        cv2.addWeighted(paved, 1 - grain, scene, grain, 0, dst=scene)
    marking_colour = (min(level + MARKING_CONTRAST.sample(rng), 255),) * 3
    smooth = sample_bernoulli(rng, 0.7)
    strip_width, period, fraction = (
        MARKING_WIDTH.sample(rng),
        DASH_PERIOD.sample(rng),
        DASH_FRACTION.sample(rng),
    )
    for line in range(lane_count + 1):
        starts = 1 + period * (np.arange(24) + rng.random())
        dashes = (
            [(1, 60)]
            if sample_bernoulli(rng, 0.2)
            else [(start, period * fraction) for start in starts]
        )
        outlines = (
            project_rectangle(left + line * lane_width, strip_width, *dash) for dash in dashes
        )
        fill_polygons(scene, outlines, marking_colour, smooth=smooth)


def draw_lights(scene: MatLike, rng: np.random.Generator) -> None:
    """Darken the scene to night, and draw round lights with a glow."""
    cv2.convertScaleAbs(scene, dst=scene, alpha=rng.uniform(0.1, 0.7))
    lights = np.zeros_like(scene)
    for _ in range(rng.integers(4, 40)):
        disc = sample_point(scene, rng) + UNIT_CIRCLE * LIGHT_RADIUS.sample(rng)
        fill_polygons(lights, [disc], tuple(rng.normal((245, 230, 205), 25).tolist()), smooth=True)
    cv2.add(scene, cv2.max(lights, cv2.GaussianBlur(lights, (0, 0), LIGHT_GLOW.sample(rng))), scene)


def draw_spiked_railing(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw a railing whose bars extend above the rail and end in bright tips."""
    origin, period = sample_point(scene, rng), LogUniform(6, 30).sample(rng)
    along = np.array([1, rng.normal(0, 0.15)])
    feet = origin + np.arange(-20, 21)[:, None] * period * along
    tip, post = (np.array([0, LogUniform(*span).sample(rng)]) for span in ((5, 22), (20, 90)))
    bars = [np.array([foot - tip, foot + post]) for foot in feet]
    draw_paths(scene, [feet[[0, -1]], *bars], sample_colour(rng), rng)
    draw_paths(scene, [np.array([f - tip, f - tip / 3]) for f in feet], sample_colour(rng), rng)


def draw_reflections(scene: MatLike, rng: np.random.Generator) -> None:
    """Draw posts on wet ground, each with a blurred, fading reflection."""
    colour, mirrored = sample_colour(rng), np.zeros_like(scene)
    posts = [(sample_point(scene, rng), rng.uniform(20, 90)) for _ in range(rng.integers(2, 8))]
    for foot, length in posts:
        for fraction in (1.0, 0.7, 0.4):
            shade = tuple(level * (0.6 - 0.45 * fraction) for level in colour)
            outline = foot + (UNIT_SQUARE - (0.5, 0)) * (2, length * fraction)
            fill_polygons(mirrored, [outline], shade, smooth=True)
    cv2.add(scene, cv2.GaussianBlur(mirrored, (0, 0), rng.uniform(0.6, 2)), dst=scene)
    draw_paths(scene, [np.array([foot, foot - (0, length)]) for foot, length in posts], colour, rng)
