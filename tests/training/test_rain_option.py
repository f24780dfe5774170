from dataclasses import replace

import numpy as np

from edge_derain.bundling.probe_pairs import build_default_probe
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.evaluation import recalibration
from edge_derain.runtime.checks.dataset.reading import compute_difference_energies


def test_rain_type_propagates_from_training_to_probe(cli, pairs_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(recalibration.RAIN_SAMPLES_PER_IMAGE, "image", 2)
    options = "--clean", pairs_directory / "clean", "--steps", 1, "--crop", 32, "--batch", 2
    cli("train", "--model", "realtime", "--rain", "drops", *options, "--out", tmp_path)
    cli("quantize", tmp_path / "model.safetensors", *options, "--out", tmp_path / "int8")
    checkpoint = Checkpoint.load(tmp_path / "int8")
    assert [record["data"][0]["rain"] for record in checkpoint.provenance] == ["drops", "drops"]

    def compute_removed_light(model):
        return sum(
            compute_difference_energies(*pair)[1] for (pair,) in build_default_probe(model).clips
        )

    assert build_default_probe(checkpoint).skip_reason is None
    assert compute_removed_light(checkpoint) > 5 * compute_removed_light(
        Checkpoint.load(find_model("realtime"))
    )


def test_rain_type_defaults_to_streaks_if_provenance_has_none():
    checkpoint = Checkpoint.load(find_model("realtime"))
    unnamed = replace(checkpoint, provenance=({"data": [{"kind": "synthetic rain"}]},))
    assert np.array_equal(build_default_probe(unnamed).clips, build_default_probe(checkpoint).clips)


def test_rain_option_without_clean_is_rejected(cli, pairs_directory, tmp_path):
    outcome = cli("train", "--data", pairs_directory, "--rain", "both", "--out", tmp_path)
    assert outcome.status == 2 and "`clean`" in outcome.err
