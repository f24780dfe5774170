"""Files written by release 0.2.0 must stay readable. Never regenerate its `realtime` checkpoint."""

from pathlib import Path

import cv2

from edge_derain import Derainer
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import make_float_predictor

CHECKPOINT = Path(__file__).with_name("checkpoint-format-2.safetensors")


def test_checkpoint_format_2_loads_all_parts_and_exports(export_bundle, rainy_pairs):
    checkpoint = Checkpoint.load(CHECKPOINT)
    assert checkpoint.quantized and checkpoint.calibration and checkpoint.get_data_terms()
    rainy, _ = rainy_pairs[0]
    image, _ = make_float_predictor(checkpoint)({"frame": rainy})
    exported_image = Derainer(export_bundle("arm", str(CHECKPOINT)))(rainy, always_on=True).image
    assert cv2.PSNR(image, exported_image) > cv2.PSNR(image, rainy) + 6


def test_checkpoint_format_2_supports_fine_tuning(cli, pairs_directory, tmp_path):
    options = "--data", pairs_directory, "--steps", 1, "--out", tmp_path
    assert cli("train", "--init", CHECKPOINT, *options).status == 0
