"""Write docs/images: a public-domain photograph with synthetic rain, and the derained result."""

from pathlib import Path

import cv2
import numpy as np
import skimage.data
from PIL import Image

from edge_derain import Derainer
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import MIDDLE, NEAR, RainPreset
from edge_derain.data.synthetic.street import Pedestrian

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs/images"
RAIN = RainPreset((MIDDLE, NEAR), edited=True)
FRAME_COUNT, WARM_UP_FRAME_COUNT, FRAME_RATE = 16, 4, 12
SIZE = 480, 320


def main() -> None:
    rng = np.random.default_rng(1)
    photo = skimage.data.rocket()
    Image.fromarray(render_rainy_clip(photo[None], RAIN, rng)[0][0]).save(
        IMAGE_DIRECTORY / "rainy.jpg", quality=90
    )

    scenes = np.stack(
        [cv2.resize(photo, SIZE, interpolation=cv2.INTER_AREA)]
        * (WARM_UP_FRAME_COUNT + FRAME_COUNT)
    )
    outline = np.array([(0, 0), (3, 0), (3, 11), (0, 11)], float)
    pedestrian = Pedestrian((outline,), (215, 215, 205), translucent=False, smooth=False)
    for frame_index, scene in enumerate(scenes):
        pedestrian.draw(scene, np.array([280 + 3 * frame_index, 290], float))
    rainy = render_rainy_clip(scenes, RAIN, rng)[0]
    results = Derainer("video").stream(rainy, FRAME_RATE)
    pairs = [np.hstack([frame, result.image]) for frame, result in zip(rainy, results, strict=True)]
    first_frame, *later_frames = map(Image.fromarray, pairs[WARM_UP_FRAME_COUNT:])
    first_frame.save(
        IMAGE_DIRECTORY / "derained.webp",
        append_images=later_frames,
        duration=1000 // FRAME_RATE,
        loop=0,
        quality=55,
    )


if __name__ == "__main__":
    main()
