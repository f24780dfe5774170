"""The motion that a stream would estimate in a training clip, errors included."""

import cv2
import numpy as np

from edge_derain.data.synthetic.distributions import sample_categorical
from edge_derain.runtime.inference.temporal.alignment import Aligner
from edge_derain.runtime.inference.temporal.changes import rgb_to_luma
from edge_derain.runtime.inference.temporal.optical_flow import LumaFrame

MOTION_STRIDE = 4  # pixels between stored flow vectors
# A stream estimates motion at 1/2 of the size at 480p, and at 1/4 at 720p.
DOWNSCALE_FACTORS = {1: 0.08, 2: 0.57, 4: 0.35}
MAX_REMAINING_RAIN = 0.3  # in the previous result


def estimate_clip_motion(
    rainy: np.ndarray, clean: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return float16 T x H/4 x W/4 x 2 x 3 for uint8 RGB clips T x H x W x 3.

    The last two axes are (backward, forward) and (x, y, is_cut), with the flow in pixels. The first
    and the last frame get zeros.
    """
    frame_count, height, width, _ = rainy.shape
    size = width // MOTION_STRIDE, height // MOTION_STRIDE
    factor, rain_fraction = (
        sample_categorical(rng, DOWNSCALE_FACTORS),
        rng.uniform(0, MAX_REMAINING_RAIN),
    )
    frames = [LumaFrame(rgb_to_luma(frame), factor) for frame in rainy]
    motions, aligner = np.zeros((frame_count, *size[::-1], 2, 3), np.float16), Aligner()
    for index in range(1, frame_count - 1):
        previous_result = cv2.addWeighted(
            frames[index - 1].luma,
            rain_fraction,
            rgb_to_luma(clean[index - 1]),
            1 - rain_fraction,
            0,
        )
        neighbours = LumaFrame(previous_result, factor), frames[index + 1]
        for direction, motion in enumerate(aligner.estimate_motions(frames[index], *neighbours)):
            if motion:
                flow = cv2.resize(motion.flow, size, interpolation=cv2.INTER_AREA)
                motions[index, ..., direction, :2] = flow * factor
                motions[index, ..., direction, 2] = motion.is_cut
    return motions


def mirror_clip_motion(motions: np.ndarray) -> np.ndarray:
    """Return the motion of the horizontally flipped clip."""
    mirrored = motions[:, :, ::-1].copy()
    mirrored.view(np.uint16)[..., 0] ^= 0x8000  # negates x; float16 arithmetic is slow in NumPy
    return mirrored
