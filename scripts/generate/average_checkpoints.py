"""Interpolate the float weights of a fine-tuned checkpoint with those that it started from.

    python scripts/generate/average_checkpoints.py INITIAL FINE_TUNED FRACTION OUTPUT

FRACTION is the weight of FINE_TUNED. The result recovers much of what a short fine-tuning loses.
"""

import argparse
from pathlib import Path

import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint, load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("initial", type=load_model, metavar="INITIAL")
    parser.add_argument("fine_tuned", type=load_model, metavar="FINE_TUNED")
    parser.add_argument("fraction", type=float, metavar="FRACTION")
    parser.add_argument("output_path", type=Path, metavar="OUTPUT")
    options = parser.parse_args()
    initial, fine_tuned, fraction = (
        options.initial,
        options.fine_tuned,
        np.float32(options.fraction),
    )
    weights = {
        name: fraction * values + (1 - fraction) * initial.weights[name]
        for name, values in fine_tuned.weights.items()
    }
    *earlier, last = fine_tuned.float_provenance
    provenance = *earlier, last | {"interpolation_fraction": options.fraction}
    Checkpoint(fine_tuned.architecture, weights, provenance).save(options.output_path)


if __name__ == "__main__":
    main()
