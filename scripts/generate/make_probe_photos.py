"""Copy the photographs listed in calibration/probe.toml from scikit-image's wheel.

They are committed, so that export needs neither scikit-image nor the network.
"""

import tomllib
from pathlib import Path

import skimage.data
from PIL import Image

CALIBRATION_DIRECTORY = Path(__file__).parents[2] / "calibration"


def main() -> None:
    probe_settings = tomllib.loads(
        (CALIBRATION_DIRECTORY / "probe.toml").read_text(encoding="utf-8")
    )
    (CALIBRATION_DIRECTORY / "photos").mkdir(exist_ok=True)
    for name in probe_settings["photos"]:
        photo = Image.fromarray(getattr(skimage.data, name)())
        photo.save(
            CALIBRATION_DIRECTORY / "photos" / f"{name}.jpg",
            quality=92,
            subsampling=0,
            optimize=True,
        )


if __name__ == "__main__":
    main()
