"""Streak layers, and the probabilities of their combinations. Sizes are for about 540p."""

from dataclasses import dataclass

from edge_derain.data.synthetic.distributions import LogUniform, Uniform
from edge_derain.data.synthetic.streaks import Ellipses, SmearedNoise, StreakLayer

DISTANT = StreakLayer(
    density=LogUniform(50, 320),
    length=LogUniform(8, 36),
    width=Uniform(0.8, 1.4),
    defocus=Uniform(0.3, 0.7),
    opacity=LogUniform(0.11, 0.38),
)
MIDDLE = StreakLayer(
    density=LogUniform(5, 50),
    length=LogUniform(12, 65),
    width=Uniform(0.8, 2.0),
    defocus=Uniform(0.3, 0.8),
    opacity=LogUniform(0.24, 0.8),
)
NEAR = StreakLayer(
    density=LogUniform(1.5, 9),
    length=LogUniform(16, 75),
    width=Uniform(1.8, 4.2),
    defocus=Uniform(0.4, 1.2),
    opacity=LogUniform(0.25, 0.85),
    min_relative_opacity=0.4,
)
DEFOCUSED = StreakLayer(
    density=LogUniform(0.7, 3),
    length=LogUniform(30, 100),
    width=Uniform(3.5, 8.0),
    defocus=Uniform(1.0, 2.4),
    opacity=LogUniform(0.17, 0.6),
    min_relative_opacity=0.5,
    taper=Uniform(0.4, 1.0),
    glint=Uniform(0.0, 0.25),
)
FAST_SHUTTER = StreakLayer(
    density=LogUniform(5, 45),
    length=LogUniform(6, 18),
    width=Uniform(1.0, 3.0),
    defocus=Uniform(0.4, 1.0),
    opacity=LogUniform(0.3, 0.8),
    min_relative_opacity=0.35,
)
SLOW_SHUTTER = StreakLayer(
    density=LogUniform(2, 40),
    length=LogUniform(55, 130),
    width=Uniform(0.8, 2.4),
    defocus=Uniform(0.4, 1.0),
    opacity=LogUniform(0.16, 0.5),
    taper=Uniform(0.5, 1.0),
    glint=Uniform(0.3, 0.8),
)
SCATTERED = StreakLayer(
    density=LogUniform(1.5, 9),
    length=LogUniform(8, 55),
    width=LogUniform(1.0, 4.5),
    defocus=Uniform(0.4, 1.3),
    opacity=LogUniform(0.24, 0.8),
    min_relative_opacity=0.4,
)
DRIZZLE = StreakLayer(
    density=LogUniform(2, 30),
    length=LogUniform(12, 110),
    width=LogUniform(0.8, 3.5),
    defocus=LogUniform(0.3, 1.3),
    opacity=LogUniform(0.1, 0.32),
    min_relative_opacity=0.4,
)
SOFT = StreakLayer(
    density=LogUniform(1, 8),
    length=LogUniform(22, 140),
    width=LogUniform(2.0, 7.0),
    defocus=Uniform(0.9, 2.2),
    opacity=LogUniform(0.1, 0.5),
    min_relative_opacity=0.45,
    taper=LogUniform(0.08, 1.0),
)
LONG = StreakLayer(
    density=LogUniform(1, 10),
    length=LogUniform(60, 190),
    width=LogUniform(0.8, 3.5),
    defocus=LogUniform(0.3, 1.3),
    opacity=LogUniform(0.15, 0.6),
    min_relative_opacity=0.35,
    taper=LogUniform(0.04, 1.0),
    glint=Uniform(0.0, 0.5),
)
DOWNPOUR = StreakLayer(
    density=LogUniform(40, 200),
    length=LogUniform(7, 45),
    width=Uniform(1.2, 3.0),
    defocus=Uniform(0.5, 1.1),
    opacity=LogUniform(0.16, 0.45),
    min_relative_opacity=0.2,
)
OPAQUE = StreakLayer(
    density=LogUniform(0.8, 7),
    length=LogUniform(14, 150),
    width=LogUniform(1.2, 5.0),
    defocus=Uniform(0.35, 1.0),
    opacity=Uniform(0.6, 1.3),
    min_relative_opacity=0.35,
    taper=LogUniform(0.03, 0.8),
    glint=Uniform(0.0, 0.5),
)
WIDE = StreakLayer(
    density=LogUniform(0.4, 2.0),
    length=LogUniform(50, 220),
    width=LogUniform(5.0, 22.0),
    defocus=LogUniform(1.2, 4.5),
    opacity=LogUniform(0.2, 0.8),
    min_relative_opacity=0.4,
    taper=LogUniform(0.1, 1.0),
    glint=Uniform(0.0, 0.15),
)
BLOBS = StreakLayer(
    density=LogUniform(1.5, 14),
    length=LogUniform(4, 16),
    width=LogUniform(2.0, 7.0),
    defocus=LogUniform(0.7, 2.0),
    opacity=LogUniform(0.2, 1.3),
    min_relative_opacity=0.25,
    taper=Uniform(0.3, 1.0),
    glint=Uniform(0.0, 0.4),
)
DRIPS = StreakLayer(
    density=LogUniform(5, 60),
    length=LogUniform(5, 24),
    width=LogUniform(0.7, 3.6),
    defocus=LogUniform(0.25, 0.9),
    opacity=LogUniform(0.3, 1.2),
    min_relative_opacity=0.15,
    taper=LogUniform(0.05, 0.7),
    columns=LogUniform(1.0, 8.0),
)
CURTAIN = StreakLayer(
    density=LogUniform(60, 260),
    length=LogUniform(35, 170),
    width=LogUniform(0.9, 3.0),
    defocus=Uniform(0.4, 1.0),
    opacity=LogUniform(0.05, 0.18),
    min_relative_opacity=0.2,
    taper=Uniform(0.5, 1.0),
    glint=Uniform(0.0, 0.3),
)
# Downscaled video has streaks one pixel wide, with sharp edges.
FINE_CURTAIN = StreakLayer(
    density=LogUniform(30, 200),
    length=LogUniform(30, 180),
    width=Uniform(0.7, 1.5),
    defocus=LogUniform(0.15, 0.4),
    opacity=LogUniform(0.07, 0.25),
    min_relative_opacity=0.2,
    taper=LogUniform(0.05, 0.8),
    glint=Uniform(0.0, 0.15),
)
FINE_DRIPS = StreakLayer(
    density=LogUniform(8, 50),
    length=LogUniform(4, 12),
    width=LogUniform(0.7, 2.0),
    defocus=LogUniform(0.2, 0.5),
    opacity=LogUniform(0.2, 0.6),
    min_relative_opacity=0.25,
    taper=LogUniform(0.05, 0.7),
    glint=Uniform(0.0, 0.4),
    columns=LogUniform(2.0, 10.0),
)
SHEETS = StreakLayer(
    density=LogUniform(6, 30),
    length=LogUniform(90, 300),
    width=LogUniform(3.0, 14.0),
    defocus=LogUniform(0.8, 2.5),
    opacity=LogUniform(0.06, 0.2),
    min_relative_opacity=0.25,
    taper=Uniform(0.6, 1.0),
    glint=Uniform(0.0, 0.1),
)
SPRAY = StreakLayer(
    density=LogUniform(40, 260),
    length=LogUniform(6, 30),
    width=LogUniform(1.3, 5.0),
    defocus=Uniform(0.6, 1.6),
    opacity=LogUniform(0.06, 0.25),
    min_relative_opacity=0.2,
    taper=Uniform(0.4, 1.0),
)
SPLASHES = StreakLayer(
    density=LogUniform(10, 250),
    length=LogUniform(0.8, 2.5),
    width=LogUniform(1.0, 5.0),
    defocus=LogUniform(0.2, 0.6),
    opacity=LogUniform(0.12, 0.6),
    min_relative_opacity=0.2,
)
RIPPLES = StreakLayer(
    density=LogUniform(8, 150),
    length=LogUniform(0.8, 1.6),
    width=LogUniform(1.0, 4.0),
    defocus=LogUniform(0.2, 0.5),
    opacity=LogUniform(0.08, 0.3),
    min_relative_opacity=0.25,
    lifetime=Uniform(1.5, 4.0),
)
BACKLIT = StreakLayer(
    density=LogUniform(50, 380),
    length=LogUniform(8, 110),
    width=LogUniform(0.7, 2.2),
    defocus=LogUniform(0.2, 0.7),
    opacity=LogUniform(0.15, 0.75),
    min_relative_opacity=0.12,
)
FLAKES = StreakLayer(
    density=LogUniform(25, 160),
    length=LogUniform(2, 9),
    width=LogUniform(1.2, 4.0),
    defocus=LogUniform(0.3, 1.0),
    opacity=LogUniform(0.2, 0.7),
    min_relative_opacity=0.15,
)
RICOCHETS = Ellipses(
    density=LogUniform(2, 25),
    width=Uniform(0.5, 1.5),
    elongation=LogUniform(4, 30),
    defocus=Uniform(0.4, 0.8),
    opacity=LogUniform(0.12, 0.5),
    angle_spread=3.0,
)
NEAR_LENS = Ellipses(
    density=LogUniform(0.7, 4),
    width=LogUniform(6, 40),
    elongation=LogUniform(1, 1.9),
    defocus=LogUniform(1.0, 3.5),
    opacity=LogUniform(0.15, 0.6),
    angle_spread=1.5,
)
NEAR_LENS_STREAKS = Ellipses(
    density=LogUniform(0.15, 0.9),
    width=LogUniform(2.5, 32),
    elongation=LogUniform(2.5, 14),
    defocus=LogUniform(0.8, 3.0),
    opacity=LogUniform(0.12, 0.6),
    angle_spread=0.25,
)
PAINTED_THIN = StreakLayer(
    density=LogUniform(14, 70),
    length=Uniform(24, 60),
    width=Uniform(0.8, 1.4),
    defocus=Uniform(0.25, 0.6),
    opacity=LogUniform(0.17, 0.48),
    min_relative_opacity=0.15,
    taper=Uniform(0.4, 1.0),
    glint=Uniform(0.1, 0.7),
)
PAINTED_BOLD = StreakLayer(
    density=LogUniform(2, 16),
    length=Uniform(24, 65),
    width=Uniform(1.2, 2.6),
    defocus=Uniform(0.3, 0.7),
    opacity=LogUniform(0.3, 0.75),
    min_relative_opacity=0.25,
    taper=Uniform(0.4, 1.0),
    glint=Uniform(0.1, 0.7),
)
SMEARED = SmearedNoise(
    density=LogUniform(18, 60),
    length=Uniform(18, 65),
    grain=Uniform(1.0, 1.7),
    black_level=Uniform(0.0, 0.25),
    opacity=LogUniform(0.28, 0.55),
)


@dataclass(frozen=True)
class RainPreset:
    """A combination of layers that are rendered together in one frame."""

    layers: tuple[StreakLayer | Ellipses | SmearedNoise, ...]
    edited: bool = False
    """Composited onto a finished photograph, without simulated weather or camera."""
    dense: bool = False
    """The streaks merge into a veil that covers every pixel."""
    upright: bool = False
    """Nearly vertical, and therefore easily confused with planks or railings."""
    night_probability: float | None = None
    monochrome_probability: float | None = None
    """These two replace the generator's defaults, for rain that is lit by a lamp."""


_CAMERA_PRESETS = {
    RainPreset((DRIZZLE,)): 0.02,
    RainPreset((SOFT,)): 0.02,
    RainPreset((LONG,)): 0.025,
    RainPreset((DRIZZLE, LONG)): 0.02,
    RainPreset((SOFT, LONG)): 0.02,
    RainPreset((DRIZZLE, SCATTERED)): 0.02,
    RainPreset((SOFT, SCATTERED)): 0.025,
    RainPreset((SCATTERED,)): 0.025,
    RainPreset((SCATTERED, SCATTERED)): 0.025,
    RainPreset((MIDDLE,)): 0.02,
    RainPreset((MIDDLE, NEAR)): 0.025,
    RainPreset((NEAR, DEFOCUSED)): 0.02,
    RainPreset((FAST_SHUTTER, NEAR)): 0.025,
    RainPreset((DISTANT, FAST_SHUTTER)): 0.015,
    RainPreset((DISTANT, MIDDLE)): 0.015,
    RainPreset((DISTANT, SCATTERED)): 0.015,
    RainPreset((MIDDLE, NEAR, DEFOCUSED)): 0.015,
    RainPreset((SLOW_SHUTTER, SCATTERED)): 0.02,
    RainPreset((DOWNPOUR, SCATTERED)): 0.02,
    RainPreset((OPAQUE,)): 0.04,
    RainPreset((OPAQUE, DRIZZLE)): 0.06,
    RainPreset((OPAQUE, MIDDLE)): 0.04,
    RainPreset((OPAQUE, SOFT, MIDDLE)): 0.05,
    RainPreset((OPAQUE, BLOBS, DRIZZLE)): 0.04,
    RainPreset((WIDE,)): 0.06,
    RainPreset((WIDE, DRIZZLE)): 0.05,
    RainPreset((WIDE, SOFT, OPAQUE)): 0.04,
    RainPreset((BLOBS,)): 0.025,
    RainPreset((BLOBS, FAST_SHUTTER)): 0.03,
    RainPreset((BLOBS, SOFT)): 0.02,
    RainPreset((DRIPS,)): 0.025,
    RainPreset((DRIPS, SOFT)): 0.025,
    RainPreset((CURTAIN,)): 0.02,
    RainPreset((CURTAIN,), dense=True): 0.04,
    RainPreset((CURTAIN, LONG), dense=True): 0.02,
    RainPreset((SPRAY, SCATTERED), dense=True): 0.03,
}
_EDITED_PRESET = RainPreset((PAINTED_THIN, PAINTED_BOLD), edited=True)

IMAGE_PRESETS = _CAMERA_PRESETS | {
    _EDITED_PRESET: 0.6,
    RainPreset((SMEARED,), edited=True): 0.02,
    RainPreset((CURTAIN, CURTAIN)): 0.07,
    RainPreset((CURTAIN, SOFT), dense=True): 0.03,
    RainPreset((SPRAY, SPRAY)): 0.06,
    RainPreset((DOWNPOUR,), dense=True): 0.04,
    RainPreset((SPRAY, DISTANT), dense=True): 0.06,
    RainPreset((DRIPS, DRIPS)): 0.04,
    RainPreset((DRIPS,), edited=True): 0.04,
    RainPreset((FINE_DRIPS,), edited=True): 0.04,
    # In a single frame, splashes resemble gravel. Most are not removed, but sigma must account for
    # them.
    RainPreset((FINE_DRIPS, SPLASHES), edited=True): 0.14,
    RainPreset((CURTAIN, SHEETS), dense=True): 0.04,
    RainPreset((FINE_CURTAIN, SHEETS), dense=True, upright=True): 0.08,
}

# These are oversampled in training, because they are hard to detect in a single frame.
_HARD_LAYERS = OPAQUE, WIDE, BLOBS
TYPICAL_HARD_RAIN = 0.1


def get_image_presets(hard_rain: float) -> dict[RainPreset, float]:
    """Return the image presets, with the weights of _HARD_LAYERS multiplied by `hard_rain`."""
    return {
        preset: weight * (hard_rain if any(layer in _HARD_LAYERS for layer in preset.layers) else 1)
        for preset, weight in IMAGE_PRESETS.items()
    }


def _make_infrared_preset(*layers: StreakLayer | Ellipses) -> RainPreset:
    return RainPreset(layers, night_probability=0.8, monochrome_probability=0.9)


VIDEO_PRESETS = _CAMERA_PRESETS | {
    _EDITED_PRESET: 0.03,
    RainPreset((DRIPS, SPLASHES)): 0.08,
    RainPreset((SPLASHES,)): 0.03,
    RainPreset((SPLASHES, DRIPS), edited=True): 0.07,
    RainPreset((RIPPLES, DRIPS), edited=True): 0.16,
    RainPreset((RIPPLES, SCATTERED), edited=True): 0.05,
    RainPreset((RIPPLES, SPLASHES)): 0.05,
    RainPreset((CURTAIN, SHEETS)): 0.2,
    RainPreset((SPRAY, DOWNPOUR)): 0.05,
    RainPreset((CURTAIN, CURTAIN)): 0.1,
    RainPreset((SPRAY,)): 0.06,
    RainPreset((MIDDLE, MIDDLE)): 0.08,
    RainPreset((MIDDLE, LONG)): 0.1,
    RainPreset((DRIPS, DRIPS)): 0.12,
    RainPreset((DRIPS, FAST_SHUTTER)): 0.03,
    RainPreset((SCATTERED, SPLASHES), dense=True): 0.06,
    RainPreset((CURTAIN, SOFT), dense=True): 0.05,
    RainPreset((CURTAIN, CURTAIN), dense=True): 0.08,
    RainPreset((SPRAY,), dense=True): 0.06,
    RainPreset((BACKLIT,), dense=True): 0.18,
    RainPreset((BACKLIT, RICOCHETS, SPLASHES), dense=True): 0.24,
    RainPreset((BACKLIT, RIPPLES, LONG), dense=True): 0.14,
    RainPreset((BACKLIT, SCATTERED)): 0.06,
    RainPreset((FLAKES,), night_probability=0.6): 0.1,
    _make_infrared_preset(NEAR_LENS, NEAR_LENS_STREAKS): 0.18,
    _make_infrared_preset(NEAR_LENS, NEAR_LENS_STREAKS, SCATTERED): 0.05,
    _make_infrared_preset(NEAR_LENS, DRIZZLE): 0.03,
}

# A drop near the lens can cover much of a small crop, and is then indistinguishable from an object.
DISTANT_VIDEO_PRESETS = {
    preset: weight for preset, weight in VIDEO_PRESETS.items() if NEAR_LENS not in preset.layers
}
