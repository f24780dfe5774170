import math

import pytest
import safetensors.torch
import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.models.architectures import ARCHITECTURES
from edge_derain.models.prediction import Prediction
from edge_derain.training.losses import RMSE_FLOOR, Objective
from edge_derain.training.perceptual import PerceptualLoss
from edge_derain.training.recipes import get_recipe
from edge_derain.training.samples import Sample

SMALL_ARCHITECTURE = "udr-s2former-small"


@pytest.fixture
def vgg():
    """VGG weights whose first convolution copies the red channel and whose second doubles it."""
    first, second = torch.zeros(64, 3, 3, 3), torch.zeros(64, 64, 3, 3)
    first[:, 0, 1, 1], second[:, 0, 1, 1] = 1, 2
    weights = {"features.0.weight": first, "features.2.weight": second}
    return weights | {f"features.{layer}.bias": torch.zeros(64) for layer in (0, 2, 5)}


@pytest.fixture
def train(cli, pairs_directory, tmp_path):
    options = "--data", pairs_directory, "--out", tmp_path / "run", "--crop", 64, "--batch", 2
    return lambda *extra_options: cli(
        "train", *options, "--steps", 2, "--device", "cpu", *extra_options
    )


def test_psnr_term_weights_four_side_outputs_by_half_in_total():
    rainy, clean = torch.zeros(1, 3, 8, 8), torch.full((1, 3, 8, 8), 0.2)  # 20 dB apart
    side_outputs = tuple(torch.zeros(1, 3, side, side) for side in (8, 4, 2, 1))
    prediction = Prediction(torch.zeros(1, 3, 8, 8), torch.zeros(1, 2, 8, 8), side_outputs)
    objective = Objective(get_recipe("paper", SMALL_ARCHITECTURE, fine_tuning=False).losses)
    expected = 1.5 * 10 * math.log10(0.1**2 + RMSE_FLOOR**2)
    assert objective(prediction, Sample({"frame": rainy}, clean), clean - rainy)[
        "psnr"
    ] == pytest.approx(expected)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_udr_has_gradient_for_every_parameter(recipe):
    torch.manual_seed(0)
    network, (rainy, clean) = (
        ARCHITECTURES[SMALL_ARCHITECTURE].build(),
        torch.rand(2, 2, 3, 64, 64) * 2 - 1,
    )
    objective = Objective(get_recipe(recipe, SMALL_ARCHITECTURE, fine_tuning=False).losses)
    sum(
        objective(network(rainy), Sample({"frame": rainy}, clean), clean - rainy).values()
    ).backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize(
    ("name", "save"), [("vgg.pth", torch.save), ("vgg.safetensors", safetensors.torch.save_file)]
)
def test_perceptual_loss_averages_both_layers(vgg, tmp_path, name, save):
    save(vgg, tmp_path / name)
    distance = PerceptualLoss(tmp_path / name)(
        torch.zeros(2, 3, 4, 4), torch.full((2, 3, 4, 4), 0.2)
    )
    assert distance == pytest.approx((0.1 + 0.2) / 2)


def test_udr_trains_with_paper_recipe_and_evaluates(train, cli, vgg, pairs_directory, tmp_path):
    torch.save(vgg, tmp_path / "vgg.pth")
    outcome = train(
        "--model", SMALL_ARCHITECTURE, "--recipe", "paper", "--vgg", tmp_path / "vgg.pth"
    )
    assert outcome.status == 0 and "Next: edge-derain export" in outcome.out
    (record,) = Checkpoint.load(tmp_path / "run/model.safetensors").provenance
    assert record["recipe"]["losses"]["psnr"] == 1 and record["vgg_sha256"]
    assert (
        "float"
        in cli("evaluate", tmp_path / "run/model.safetensors", "--data", pairs_directory).out
    )


def test_udr_teacher_accepts_crop_size_of_student(train, udr_model, tmp_path):
    assert train("--model", "realtime", "--teacher", udr_model, "--crop", 40).status == 0
    (record,) = Checkpoint.load(tmp_path / "run/model.safetensors").provenance
    assert record["teacher"]["architecture"] == SMALL_ARCHITECTURE


@pytest.mark.parametrize("content", [b"", b"text", None])
def test_train_rejects_invalid_vgg_file(train, tmp_path, content):
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "vgg.pth")
    if content is not None:
        (tmp_path / "vgg.pth").write_bytes(content)
    outcome = train("--vgg", tmp_path / "vgg.pth")
    assert outcome.status == 2 and "does not contain VGG weights" in outcome.err
