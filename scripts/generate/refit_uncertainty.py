"""Recalibrate a quantized checkpoint's uncertainty on synthetic rain. The weights are unchanged.

python scripts/generate/refit_uncertainty.py MODEL PHOTOS OUTPUT
"""

import argparse
from pathlib import Path

from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.data.sources import SyntheticRain, get_rain_type
from edge_derain.evaluation.recalibration import recalibrate_uncertainty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("photos", type=Path, metavar="PHOTOS")
    parser.add_argument("output_path", type=Path, metavar="OUTPUT")
    options = parser.parse_args()
    checkpoint = load_model(options.model)
    photos = SyntheticRain.open(options.photos, get_rain_type(checkpoint.provenance))
    recalibrate_uncertainty(checkpoint, [photos]).save(options.output_path)


if __name__ == "__main__":
    main()
