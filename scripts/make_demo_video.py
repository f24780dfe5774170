"""Write four seconds of synthetic rain on a public-domain photograph, as from a fixed camera."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from lib.video_files import write_video

from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import DISTANT, MIDDLE, RainPreset
from edge_derain.runtime.media.image_reader import read_rgb

PHOTO_PATH = Path(__file__).resolve().parents[1] / "calibration/photos/rocket.jpg"
RAIN = RainPreset((DISTANT, MIDDLE), edited=True)
SIZE = 320, 192
FRAME_COUNT, FRAME_RATE = 100, 25  # `calibrate` needs six windows of 15 frames


def write_demo_video(path: Path) -> Path:
    scene = cv2.resize(read_rgb(PHOTO_PATH), SIZE, interpolation=cv2.INTER_AREA)
    rainy, _ = render_rainy_clip(np.stack([scene] * FRAME_COUNT), RAIN, np.random.default_rng(1))
    return write_video(path, rainy, FRAME_RATE, "libx264")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, metavar="VIDEO")
    write_demo_video(parser.parse_args().output_path)
