import pickle
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.sources import PairedSource
from edge_derain.models.architectures import ARCHITECTURES
from edge_derain.training import loop
from edge_derain.training.distributed import Process
from edge_derain.training.losses import Objective
from edge_derain.training.recipes import get_recipe, make_quantization_recipe
from edge_derain.training.state import StateFile, TrainingProgress
from edge_derain.training.validation import Validation

SMALL_RUN_OPTIONS = ("--crop", 32, "--batch", 4, "--device", "cpu")


@pytest.fixture
def train(cli, pairs_directory, tmp_path):
    def run_train(*options, output_name="run"):
        return cli(
            "train",
            "--data",
            pairs_directory,
            "--out",
            tmp_path / output_name,
            *SMALL_RUN_OPTIONS,
            *options,
        )

    return run_train


def load_trained_checkpoint(directory):
    return Checkpoint.load(directory / "model.safetensors")


def test_train_improves_psnr_and_records_provenance(train, cli, pairs_directory, tmp_path):
    outcome = train("--model", "realtime", "--steps", 150)
    assert outcome.status == 0
    assert "left" in outcome.err and "Next: edge-derain export" in outcome.out

    (record,) = load_trained_checkpoint(tmp_path / "run").provenance
    assert record["steps"] == 150
    assert (record["data"][0]["training"], record["data"][0]["validation"]) == (8, 2)
    assert str(pairs_directory) not in str(record)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert len(events.Scalars("loss/rmse")) == 6

    table = cli("evaluate", tmp_path / "run/model.safetensors", "--data", pairs_directory).out
    _, header, before, after = table.splitlines()
    assert all(label in header for label in ("PSNR Y", "PSNR RGB", "SSIM Y", "SSIM RGB"))
    assert float(after.split()[-4]) > float(before.split()[-4]) + 1


def test_train_with_paper_recipe_records_stored_schedule_name(train, tmp_path):
    assert train("--recipe", "paper", "--steps", 2).status == 0
    checkpoint = load_trained_checkpoint(tmp_path / "run")
    assert checkpoint.architecture == "umffnet-t"
    assert checkpoint.provenance[0]["recipe"]["schedule"] == "halved_six_times"


def test_fine_tuning_starts_from_init_weights_and_keeps_provenance(train, tmp_path):
    train("--model", "realtime", "--steps", 3, "--seed", 1, output_name="first")
    train("--init", tmp_path / "first/model.safetensors", "--steps", 1, "--learning-rate", 1e-7)
    first, second = (
        load_trained_checkpoint(tmp_path / "first"),
        load_trained_checkpoint(tmp_path / "run"),
    )
    assert second.provenance[:-1] == first.provenance
    for name, weight in first.weights.items():
        np.testing.assert_allclose(second.weights[name], weight, atol=1e-3)


def test_boldness_is_inherited_unless_training_on_pairs(train, cli, pairs_directory, tmp_path):
    train("--model", "realtime", "--steps", 1, "--boldness", 3, output_name="bold")
    fine_tuning_options = "--init", tmp_path / "bold/model.safetensors", "--steps", 1
    train(*fine_tuning_options, output_name="paired")
    cli(
        "train",
        *fine_tuning_options,
        *SMALL_RUN_OPTIONS,
        "--clean",
        pairs_directory / "clean",
        "--out",
        tmp_path / "dry",
    )
    assert (
        load_trained_checkpoint(tmp_path / "paired").boldness,
        load_trained_checkpoint(tmp_path / "dry").boldness,
    ) == (1, 3)
    assert make_quantization_recipe(load_trained_checkpoint(tmp_path / "bold")).losses.boldness == 3


def test_distillation_changes_weights_and_inherits_data_terms(train, tmp_path):
    train("--model", "realtime", "--steps", 3, output_name="alone")
    train("--model", "realtime", "--steps", 3, "--teacher", "umffnet-t")
    baseline, distilled = (
        load_trained_checkpoint(tmp_path / "alone"),
        load_trained_checkpoint(tmp_path / "run"),
    )
    assert not np.array_equal(baseline.weights["stem.0.weight"], distilled.weights["stem.0.weight"])
    assert distilled.get_data_terms() and not baseline.get_data_terms()


def test_train_mixes_clean_images_and_pairs_with_time_budget(train, pairs_directory, tmp_path):
    train("--model", "realtime", "--clean", pairs_directory / "clean", "--minutes", 0.005)
    (record,) = load_trained_checkpoint(tmp_path / "run").provenance
    assert [source["kind"] for source in record["data"]] == ["pairs", "synthetic rain"]
    assert record["steps"] >= 1


def test_train_accepts_single_greyscale_pair_smaller_than_crop(cli, tmp_path):
    for subdirectory, level in ("rain", 120), ("clean", 100):
        (tmp_path / subdirectory).mkdir()
        cv2.imwrite(str(tmp_path / subdirectory / "a.png"), np.full((9, 11), level, np.uint8))
    options = "--model", "realtime", "--steps", 2, "--out", tmp_path / "run"
    outcome = cli("train", "--data", tmp_path, *options)
    assert outcome.status == 0 and "too few images" in outcome.out


def test_train_resumes_killed_run_from_last_save(train, pairs_directory, tmp_path):
    frequent_save_script = (
        "from edge_derain.training import loop; loop.SECONDS_BETWEEN_SAVES = 0.2; "
        "from edge_derain.cli.main import main; main()"
    )
    options = (
        "--model",
        "realtime",
        "--data",
        pairs_directory,
        "--out",
        tmp_path / "run",
        *SMALL_RUN_OPTIONS,
    )
    command = [sys.executable, "-c", frequent_save_script, "train", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "run/model.safetensors").exists():
            time.sleep(0.02)
        second = train("--model", "realtime", "--steps", 1)
        process.kill()
    assert second.status == 2 and "Another run is writing" in second.err
    saved = load_trained_checkpoint(tmp_path / "run").provenance[0]["steps"]

    changed = train("--model", "realtime", "--seed", 5)
    assert changed.status == 2 and "seed (0, not 5)" in changed.err
    resumed = train("--model", "realtime", "--steps", saved + 60)
    assert resumed.status == 0 and "Resumed at step" in resumed.err
    assert load_trained_checkpoint(tmp_path / "run").provenance[0]["steps"] == saved + 60
    assert not (tmp_path / "run/state.safetensors").exists()


def make_image_sampler(rainy, clean):
    return loop.ImageSampler(iter([(rainy, clean)] * 2), torch.device("cpu"))


def test_state_file_restores_optimizers_exactly(tmp_path):
    def make_training_step():
        torch.manual_seed(0)
        network = ARCHITECTURES["realtime"].build()
        recipe = get_recipe("fast", "realtime", fine_tuning=False)
        job = loop.TrainingJob([], recipe, loop.Budget(), Process(torch.device("cpu")))
        return network, loop._TrainingStep(network, job)

    batch = torch.randint(256, (2, 2, 16, 16, 3), dtype=torch.uint8)
    (network, step), (restored, restored_step) = make_training_step(), make_training_step()
    step(make_image_sampler(*batch), 0.5)
    state = StateFile(tmp_path / "state", {})
    state.save(network, step.optimizers, TrainingProgress(1, 1.0))
    state.restore(restored, restored_step.optimizers)
    for stepper in step, restored_step:
        torch.manual_seed(1)
        stepper(make_image_sampler(*batch), 0.5)
    assert all(map(torch.equal, network.parameters(), restored.parameters(), strict=True))


def test_train_does_not_overwrite_finished_run(train, tmp_path):
    train("--model", "realtime", "--steps", 1)
    before = (tmp_path / "run/model.safetensors").read_bytes()
    outcome = train("--model", "realtime", "--steps", 2)
    assert outcome.status == 2 and "finished run" in outcome.err
    assert (tmp_path / "run/model.safetensors").read_bytes() == before


def test_train_keeps_last_finite_checkpoint_after_nan(train, tmp_path, monkeypatch):
    factors, forward = iter([1, 1, 1, float("nan")]), Objective.forward

    def forward_with_nan(self, prediction, *images):
        residual = prediction.residual * next(factors)
        return forward(self, prediction._replace(residual=residual), *images)

    monkeypatch.setattr(Objective, "forward", forward_with_nan)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    outcome = train("--model", "realtime", "--steps", 10)
    assert outcome.status == 1 and "no longer finite" in outcome.err
    checkpoint = load_trained_checkpoint(tmp_path / "run")
    assert checkpoint.provenance[0]["steps"] == 3
    assert all(np.isfinite(weight).all() for weight in checkpoint.weights.values())


def test_train_does_not_save_weights_that_overflow_fp16(train, tmp_path):
    outcome = train("--model", "realtime", "--steps", 1, "--learning-rate", 1e7)
    assert outcome.status == 1 and not (tmp_path / "run/model.safetensors").exists()


def test_train_reports_corrupt_state_file(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/state.safetensors").write_text("half")
    outcome = train("--model", "realtime")
    assert outcome.status == 2 and "state.safetensors is corrupt" in outcome.err


RECORD_EACH_RANK = """
import os, pickle, sys
from edge_derain.api import training_options
from edge_derain.cli.main import main
from edge_derain.training import float_training

def fit(network, *arguments, real_fit=float_training.fit, **keywords):
    progress = real_fit(network, *arguments, **keywords)
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    with open(f"{sys.argv[0]}.{os.environ['RANK']}", "wb") as file:
        pickle.dump(weights, file)
    return progress

float_training.fit = fit
training_options._measure_preservation = lambda _: None
sys.exit(main())
"""


def test_distributed_training_synchronizes_two_processes(train, pairs_directory, tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(RECORD_EACH_RANK)
    options = (
        "--data",
        pairs_directory,
        "--out",
        tmp_path / "both",
        "--steps",
        3,
        *SMALL_RUN_OPTIONS,
    )
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = ["env", "GLOO_SOCKET_IFNAME=lo", *launcher, *loopback, script, "train", *options]
    subprocess.run([*map(str, command)], check=True, timeout=300)

    first, second = (pickle.loads((tmp_path / f"ranks.py.{n}").read_bytes()) for n in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    both = load_trained_checkpoint(tmp_path / "both")
    assert both.provenance[0]["processes"] == 2
    train("--steps", 3)
    baseline = load_trained_checkpoint(tmp_path / "run")
    assert not np.array_equal(baseline.weights["stem.0.weight"], both.weights["stem.0.weight"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_train_and_quantize_run_on_cuda(cli, pairs_directory, tmp_path):
    options = "--data", pairs_directory, "--steps", 30, "--device", "cuda"
    assert cli("train", *options, "--out", tmp_path).status == 0
    int8 = tmp_path / "int8.safetensors"
    assert cli("quantize", tmp_path / "model.safetensors", *options, "--out", int8).status == 0
    assert [record["device"] for record in Checkpoint.load(int8).provenance] == ["cuda", "cuda"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "resnet"), "Unknown architecture 'resnet'"),
        (("--model", "balanced", "--init", "realtime"), "as `teacher`"),
        (("--crop", 30), "multiple of 4"),
    ],
)
def test_train_rejects_invalid_options(train, options, message):
    outcome = train(*options)
    assert outcome.status == 2 and message in outcome.err


def test_training_step_overflow_in_one_optimizer_does_not_affect_other(monkeypatch, rainy_pairs):
    monkeypatch.setattr(Process, "autocast_dtype", torch.float16)
    network = ARCHITECTURES["realtime"].build()
    job = loop.TrainingJob(
        [], get_recipe("fast", "realtime", False), None, Process(torch.device("cpu"))
    )
    step = loop._TrainingStep(network, job)
    step._scaler = torch.GradScaler("cpu", init_scale=2)
    network.stem[0].bias.register_hook(lambda gradient: gradient * torch.nan)
    batch = (torch.tensor(image[None, :16, :16]) for image in rainy_pairs[0])
    step(make_image_sampler(*batch), progress_fraction=0.5)
    assert all(weight.isfinite().all() for weight in network.parameters())


@pytest.mark.parametrize("budget", [loop.Budget(steps=4), loop.Budget(minutes=1e-6)])
def test_initial_validation_is_limited_by_budget(pairs_directory, budget):
    architecture, sources = ARCHITECTURES["realtime"], [PairedSource.open(pairs_directory)]
    job = loop.TrainingJob(sources, None, budget, Process(torch.device("cpu")))
    score, remaining_job = loop.run_initial_validation(
        architecture.build(), Validation(architecture, sources), job
    )
    assert score.clip_count == 1 < len(sources[0].validation)
    assert not budget.minutes or remaining_job.budget.minutes < budget.minutes
