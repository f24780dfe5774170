"""Adding what a user's pairs lack, so that a model trained on them alone preserves the scene.

Pairs from footage contain nothing that moves, because the ground truth of a moving region is
unknown. A model that sees only those learns that every change between frames is rain.
"""

import cv2
import numpy as np

from edge_derain.data.synthetic.clips import synthesize_clip
from edge_derain.data.synthetic.distributions import sample_bernoulli
from edge_derain.data.synthetic.moving_objects import Frames, add_moving_objects, sample_time_step
from edge_derain.data.synthetic.scenes import vary_scene

GENERATED_CLIP_PROBABILITY = 0.22  # with a moving camera and other rain, on the user's scene
DRY_CLIP_PROBABILITY = 0.15


def augment_clip(rainy: Frames, clean: Frames, rng: np.random.Generator) -> tuple[Frames, Frames]:
    """Return the clip with moving objects behind its rain, or a clip generated from its scene."""
    if sample_bernoulli(rng, GENERATED_CLIP_PROBABILITY):
        return synthesize_clip(vary_scene(np.ascontiguousarray(clean[0]), rng), rng, len(clean))
    scenes = clean.copy()
    add_moving_objects(scenes, rng, sample_time_step(rng))
    if sample_bernoulli(rng, DRY_CLIP_PROBABILITY):
        return scenes, scenes
    return composite_rain(rainy, clean, scenes), scenes


def composite_rain(rainy: np.ndarray, clean: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return `background` plus the rain layer `rainy - clean`, for RGB images or clips."""
    shape = background.shape
    rainy, clean, background = (
        images.reshape(-1, *shape[-2:]) for images in (rainy, clean, background)
    )
    rain = cv2.subtract(rainy, clean, dtype=cv2.CV_16S)
    # A saturated channel underestimates the streak, so use the maximum over the channels.
    channel_max = np.maximum(np.maximum(rain[..., 0], rain[..., 1]), rain[..., 2])
    np.copyto(rain, channel_max[..., None], where=rainy == 255)
    return cv2.add(background, rain, dtype=cv2.CV_8U).reshape(shape)
