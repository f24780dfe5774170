"""The types of synthetic rain that the `rain` option selects."""

import numpy as np

from edge_derain.data.synthetic.distributions import sample_categorical
from edge_derain.data.synthetic.drops import add_drops
from edge_derain.data.synthetic.rain import synthesize_pair
from edge_derain.data.synthetic.rain_presets import TYPICAL_HARD_RAIN

STREAKS, DROPS, BOTH = "streaks", "drops", "both"
# A model for BOTH must also handle each type alone: glass stays wet after rain, and stays dry under
# a hood.
MIXED_RAIN_PROBABILITIES = {STREAKS: 0.25, DROPS: 0.25, BOTH: 0.5}


def add_synthetic_rain(
    photo: np.ndarray, rain: str, rng: np.random.Generator, hard_rain: float = TYPICAL_HARD_RAIN
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(rainy, clean)` from the training distribution for `rain`. A few have no rain."""
    return add_rain_of_type(
        photo,
        sample_categorical(rng, MIXED_RAIN_PROBABILITIES) if rain == BOTH else rain,
        rng,
        hard_rain,
    )


def add_rain_of_type(
    photo: np.ndarray, rain: str, rng: np.random.Generator, hard_rain: float = TYPICAL_HARD_RAIN
) -> tuple[np.ndarray, np.ndarray]:
    """Like `add_synthetic_rain`, except that BOTH always gives drops in front of streaks."""
    streaked, clean = synthesize_pair(photo, rng, hard_rain)
    if rain == STREAKS or np.array_equal(streaked, clean):
        return streaked, clean
    return add_drops(streaked if rain == BOTH else clean, rng), clean
