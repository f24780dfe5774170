import re

import cv2
import numpy as np
import pytest
import skimage.data
from lib.video_files import write_video

from edge_derain.api.export_plan import plan_export
from edge_derain.bundling.profiles import load_profile
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import BLOBS, DRIPS, MIDDLE, RainPreset

SMALL_RUN_OPTIONS = ("--crop", 32, "--batch", 4, "--device", "cpu")


def write_pairs(directory, rainy, clean):
    for subdirectory, clip in ("rain", rainy), ("clean", clean):
        (directory / subdirectory).mkdir(parents=True)
        for index, frame in enumerate(clip):
            cv2.imwrite(str(directory / subdirectory / f"{index}.png"), frame)


def test_video_training_on_photographs_improves_psnr_and_is_deterministic(
    cli, pairs_directory, tmp_path
):
    def train(output_path, steps):
        options = (
            "--clean",
            pairs_directory / "clean",
            "--steps",
            steps,
            "--out",
            tmp_path / output_path,
        )
        assert cli("train", "--model", "video", *SMALL_RUN_OPTIONS, *options).status == 0
        return Checkpoint.load(tmp_path / output_path / "model.safetensors")

    np.testing.assert_equal(train("a", 3).weights, train("b", 3).weights)
    (record,) = train("c", 150).provenance
    assert record["validation_psnr_y"] > record["initial_validation_psnr_y"] + 0.3


def test_video_fine_tuning_and_quantization_accept_consecutive_frames(cli, tmp_path):
    scene = skimage.data.coffee()[None, 100:164, 200:264].repeat(15, axis=0)
    clips = render_rainy_clip(scene, RainPreset((MIDDLE,), edited=True), np.random.default_rng(1))
    write_pairs(tmp_path / "pairs", *clips)
    options = "--data", tmp_path / "pairs", "--steps", 2, *SMALL_RUN_OPTIONS
    assert cli("train", "--init", "video", *options, "--out", tmp_path).status == 0
    output_path = tmp_path / "int8.safetensors"
    assert (
        cli("quantize", tmp_path / "model.safetensors", *options, "--out", output_path).status == 0
    )
    assert [*Checkpoint.load(output_path).quantized.inputs] == ["frame", "changes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "video"), "consecutive frames"),
        (("--model", "video", "--recipe", "paper"), 'Set `recipe` to "fast"'),
        (("--model", "realtime", "--teacher", "video"), "`teacher` must be an image model"),
    ],
)
def test_video_training_rejects_invalid_options(cli, rainy_pairs, tmp_path, options, message):
    for subdirectory, images in zip(("rain", "clean"), zip(*rainy_pairs, strict=True), strict=True):
        (tmp_path / subdirectory).mkdir()
        for name, image in zip("abcde", images, strict=False):
            cv2.imwrite(str(tmp_path / subdirectory / f"{name}.png"), image)
    outcome = cli(
        "train", *options, "--data", tmp_path, *SMALL_RUN_OPTIONS, "--out", tmp_path / "run"
    )
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("model", ["video", "realtime"])
def test_train_accepts_rain_free_video(cli, tmp_path, model):
    photo = skimage.data.coffee()
    (tmp_path / "clean").mkdir()
    write_video(tmp_path / "clean" / "pan.mkv", [photo[:160, 4 * t :][:, :160] for t in range(30)])
    options = "--clean", tmp_path / "clean", "--steps", 2, "--out", tmp_path / "run"
    assert cli("train", "--init", model, *SMALL_RUN_OPTIONS, *options).status == 0
    record = Checkpoint.load(tmp_path / "run" / "model.safetensors").provenance[-1]
    assert record["data"][0]["is_video"] and record["validation_psnr_y"] > 15
    (plan,) = plan_export(
        [str(tmp_path / "run" / "model.safetensors")],
        [load_profile("x86")],
        None,
        tmp_path / "clean",
        None,
    )
    assert plan.must_quantize and plan.source.describe()["is_video"]


def test_train_rejects_video_that_is_too_short(cli, tmp_path):
    write_video(tmp_path / "short.mkv", [skimage.data.coffee()[:64, :64]] * 10)
    options = "--clean", tmp_path / "short.mkv", "--out", tmp_path / "run"
    result = cli("train", "--init", "video", *options)
    assert result.status == 2 and "has 10 frames" in result.err


@pytest.mark.slow
def test_fine_tuning_on_static_pairs_retains_preservation(cli, tmp_path):
    scenes = skimage.data.coffee()[None, 100:228, 200:328].repeat(40, axis=0) // 2
    preset = RainPreset((DRIPS, BLOBS), edited=True)
    write_pairs(tmp_path / "pairs", *render_rainy_clip(scenes, preset, np.random.default_rng(1)))
    options = "--data", tmp_path / "pairs", "--steps", 100, "--out", tmp_path / "run"
    result = cli("train", "--init", "video", "--device", "cpu", *options)
    before, after = map(float, re.findall(r"Preservation .*? figures ([\d.]+)", result.out))
    assert after > before - 0.1
    assert f"--data {tmp_path / 'pairs'} --target" in result.out
