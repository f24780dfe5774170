import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import faulty_models
from helpers.error_samples import build_histogram, sample_images

from edge_derain.checkpoints.checkpoint import Checkpoint, load_model
from edge_derain.data.sources import PairedSource, SyntheticRain
from edge_derain.evaluation.recalibration import (
    get_calibration_image_hashes,
    is_fitted_on_synthetic_rain,
    recalibrate_uncertainty,
)
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.checks.probe import Probe, compute_image_hash
from edge_derain.runtime.inference.bundle import Bundle
from edge_derain.runtime.inference.tables import Tables
from edge_derain.uncertainty.fitting import fit_parameters
from edge_derain.uncertainty.tabulation import build_nominal_tables, build_tables

NOMINAL = build_nominal_tables()
ONE_STEP_OPTIONS = "--steps", 1, "--crop", 48, "--batch", 4

pytestmark = pytest.mark.usefixtures("skip_training_preservation")


def test_fit_parameters_recovers_distribution_that_differs_from_nominal():
    # Heavier tails, and a floor of noise such as quantization adds.
    alpha, beta = np.hypot(NOMINAL.alpha * 0.7, 0.8), NOMINAL.beta * 0.9
    fitted = build_tables(
        **fit_parameters(build_histogram(sample_images(alpha, beta, image_count=20)))
    )
    held_out = build_histogram(sample_images(alpha, beta, image_count=20, seed=1))
    before, after, truth = (
        compute_calibration_metrics(held_out, tables).get_point_estimates()
        for tables in (NOMINAL, fitted, build_tables(alpha, beta))
    )
    assert before["miscalibration_area"] > 0.05 and before["ence"] > 0.2
    assert after["miscalibration_area"] < 0.005 and after["ence"] < truth["ence"] + 0.03
    assert after["nll"] < truth["nll"] + 0.01


@pytest.mark.parametrize("error", [0, 255])
def test_fit_parameters_gives_valid_tables_for_one_extreme_pixel(error):
    image, codes = np.zeros((1, 1, 3), np.uint8), np.zeros((1, 1, 2), np.uint8)
    tables = build_tables(**fit_parameters(build_histogram([(image, image + error, image, codes)])))
    assert all(np.isfinite(values).all() for values in vars(tables).values())
    assert tables.alpha.min() > 0 and tables.sigma.min() > 0
    assert (np.diff(tables.tail) <= 0).all()


def test_quantize_calibrates_float_and_int8_on_validation_split(
    cli, pairs_directory, rainy_pairs, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_derain.evaluation.recalibration.MIN_RECALIBRATION_IMAGE_COUNT", 2)
    output_path = tmp_path / "int8.safetensors"
    result = cli(
        "quantize", "realtime", "--data", pairs_directory, *ONE_STEP_OPTIONS, "--out", output_path
    )
    checkpoint = Checkpoint.load(output_path)
    assert "only 2 validation images" in result.err
    assert set(get_calibration_image_hashes(checkpoint)) == {
        compute_image_hash(clean) for _, clean in rainy_pairs[8:]
    }
    assert not is_fitted_on_synthetic_rain(checkpoint)
    assert (checkpoint.calibration["int8/sigma"] != checkpoint.calibration["float/sigma"]).any()


def test_quantize_with_few_pairs_replaces_int8_tables_with_float_tables(
    cli, pairs_directory, tmp_path
):
    output_path = tmp_path / "int8.safetensors"
    cli("quantize", "realtime", "--data", pairs_directory, *ONE_STEP_OPTIONS, "--out", output_path)
    new, old = Checkpoint.load(output_path).calibration, load_model("realtime").calibration
    for precision in "float", "int8":
        np.testing.assert_equal(new[f"{precision}/sigma"], old["float/sigma"])


def test_recalibrate_fits_float_checkpoint_on_synthetic_rain(pairs_directory):
    checkpoint = replace(faulty_models.load_valid_checkpoint(), quantized=None, calibration={})
    fitted = recalibrate_uncertainty(checkpoint, [SyntheticRain.open(pairs_directory / "clean")])
    assert is_fitted_on_synthetic_rain(fitted)
    assert "float/alpha" in fitted.calibration and "int8/alpha" not in fitted.calibration


@pytest.mark.parametrize("pair_count", [0, 2])
def test_recalibrate_keeps_tables_with_too_few_validation_pairs(pairs_directory, pair_count):
    checkpoint, source = faulty_models.load_valid_checkpoint(), PairedSource.open(pairs_directory)
    source = replace(source, validation=source.validation[:pair_count])
    assert recalibrate_uncertainty(checkpoint, [source]) is checkpoint


def test_export_calibrates_each_artifact_and_evaluates_on_held_out_pairs(
    cli, export_bundle, pairs_directory, rainy_pairs, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_derain.evaluation.recalibration.MIN_RECALIBRATION_IMAGE_COUNT", 2)
    output_path = tmp_path / "out"
    options = (
        "--target",
        "x86",
        "--model",
        "realtime",
        "--data",
        pairs_directory,
        "--out",
        output_path,
    )
    assert cli("export", *options).status == 0
    bundle, default_bundle = Bundle.open(output_path), Bundle.open(export_bundle("x86"))
    sigmas = {
        Tables.from_bytes(source_bundle.read(artifact.tables)).sigma.tobytes()
        for source_bundle in (bundle, default_bundle)
        for artifact in source_bundle.models[0].artifacts
    }
    assert len(sigmas) == 3  # the default bundle's artifacts have identical tables

    (model,) = bundle.models
    probe_pairs = Probe.from_bundle(bundle, model).read_pairs(bundle, model)
    probe_hashes = [compute_image_hash(pair.clean) for pair in probe_pairs]
    assert probe_hashes == [compute_image_hash(clean) for _, clean in rainy_pairs[:8]]
    result = cli("check", "--bundle", output_path, "--data", pairs_directory, "--json")
    reasons = {verdict["name"]: verdict["reason"] for verdict in json.loads(result.out)["verdicts"]}
    assert "8 of the 20" in reasons["calibration"]

    for subdirectory in "rain", "clean":
        (tmp_path / "renamed" / subdirectory).mkdir(parents=True)
        shutil.copy(
            pairs_directory / subdirectory / "9.png",
            tmp_path / "renamed" / subdirectory / "new.png",
        )
    result = cli("check", "--bundle", output_path, "--data", tmp_path / "renamed")
    assert result.status == 2 and "fitted on every one of these pairs" in result.err
