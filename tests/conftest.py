"""Shared fixtures. None of them needs data from outside the repository.

scripts/test_oldest_python.sh loads this file on Python 3.8, where `edge_derain` is a bundle's
run.pyz. Fixtures therefore import PyTorch and the workstation packages only when they run.
"""

import os
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import skimage.data
from helpers.pairs import write_pairs
from hypothesis import settings

import edge_derain
from edge_derain.runtime.inference.backends import compiled_cache
from edge_derain.runtime.system_info import count_usable_cores

# The bundle whose run.pyz is under test. It is unset when the whole package is installed.
DEVICE_BUNDLE = os.environ.get("TEST_BUNDLE")
PAIR_COUNT = 10

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Tests that export, train, render much data or start processes. `-m "not slow"` deselects them.
SLOW_FIXTURES = {"export_bundle", "udr_model"}
SLOW_PATHS = (
    "tests/bundling/",
    "tests/checkpoints/",
    "tests/data/",
    "tests/evaluation/",
    "tests/formats/",
    "tests/models/",
    "tests/quantization/",
    "tests/released/",
    "tests/report/",
    "tests/runtime/checks/footage/",
    "tests/runtime/checks/preservation/",
    "tests/runtime/checks/test_check.py",
    "tests/runtime/inference/backends/",
    "tests/runtime/inference/temporal/test_rain_screening.py",
    "tests/runtime/pipeline/",
    "tests/test_api.py",
    "tests/test_faults.py",
    "tests/test_install.py",
    "tests/training/",
)
# These run first, so that no xdist worker starts one of them when the others are about to finish.
SCHEDULED_FIRST_PATHS = (
    "tests/test_install.py",
    "tests/test_api.py",
    "tests/training/",
    "tests/test_faults.py",
    "tests/bundling/",
    "tests/runtime/checks/",
    "tests/quality/",
    "tests/runtime/pipeline/",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The extra worker uses a core while another waits for a live camera or for a bundle."""
    return count_usable_cores() + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: [not item.nodeid.startswith(path) for path in SCHEDULED_FIRST_PATHS]
    )
    for item in items:
        if item.nodeid.startswith(SLOW_PATHS) or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_DERAIN_CACHE", str(shared_directory / "cache"))
        # The tests share more compiled models than the cache keeps by default.
        patch.setattr(compiled_cache, "MAX_ENTRY_COUNT", 1000)
        yield


@pytest.fixture(scope="session", autouse=True)
def _limit_resources():
    """Use one inference thread, as each core has a worker, and a pool that fills quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edge_derain.runtime.system_info.count_usable_cores", lambda: 1)
        if not DEVICE_BUNDLE:
            patch.setattr("edge_derain.data.batches.POOL_PIXELS", 3_000_000)
        yield


@pytest.fixture
def cli(capsys):
    """`cli(*arguments)` runs `edge-derain`, or the run.pyz of TEST_BUNDLE, in this process."""
    if DEVICE_BUNDLE:
        from edge_derain.runtime.commands.device import main
    else:
        from edge_derain.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        return CommandResult(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all xdist workers of this run share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session")
def export_bundle(shared_directory):
    """A function of `(target, *models)` that returns a bundle directory.

    With `evaluate=False` the bundle has a small probe and no report, and exports much faster.
    Tests share each bundle, so copy it before modifying it.
    """
    if DEVICE_BUNDLE:
        return lambda: Path(DEVICE_BUNDLE)
    from filelock import FileLock
    from helpers.probes import use_default_probe, use_small_probe

    def get_or_export_bundle(target="x86", *models, evaluate=True):
        models = models or ("realtime",)
        name = "-".join([*(Path(model).stem for model in models), f"evaluate={evaluate}"])
        directory = shared_directory / "bundles" / name / target
        with FileLock(shared_directory / f"{name}-{target}.lock"):
            if not directory.exists():
                with use_default_probe() if evaluate else use_small_probe():
                    edge_derain.export(target, model=models, out=directory, report=evaluate)
        return directory

    return get_or_export_bundle


@pytest.fixture
def small_probe():
    """Gives the test's own exports a small probe."""
    from helpers.probes import use_small_probe

    with use_small_probe():
        yield


@pytest.fixture
def skip_training_preservation(monkeypatch):
    """Stops `train` and `quantize` from measuring preservation, which outlasts a short run."""
    monkeypatch.setattr("edge_derain.api.training_options._measure_preservation", lambda _: None)


@pytest.fixture(scope="session")
def udr_model(tmp_path_factory):
    """The path of an untrained small UDR-S2Former whose outputs vary by several levels."""
    import torch

    from edge_derain.checkpoints.checkpoint import Checkpoint
    from edge_derain.checkpoints.networks import extract_weights
    from edge_derain.models.architectures import ARCHITECTURES

    torch.manual_seed(0)
    weights = extract_weights(ARCHITECTURES["udr-s2former-small"].build())
    weights["heads.residual.0.weight"] *= 200
    weights["heads.codes.0.weight"] *= 10
    path = tmp_path_factory.mktemp("models") / "udr.safetensors"
    Checkpoint("udr-s2former-small", weights, ()).save(path)
    return str(path)


@pytest.fixture(scope="session")
def rainy_pairs():
    """PAIR_COUNT (rainy, clean) pairs of 96 x 128 uint8 RGB images, all with visible rain."""
    if DEVICE_BUNDLE:  # run.pyz has no rain generator
        from helpers.runner import CLEAN_SCENE, iter_rainy_scene_frames

        return [
            (frame[:96, :128].copy(), CLEAN_SCENE[:96, :128])
            for frame in iter_rainy_scene_frames(PAIR_COUNT)
        ]

    from edge_derain.data.synthetic.rain import synthesize_pair

    photos = skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()
    rng, pairs = np.random.default_rng(0), []
    while len(pairs) < PAIR_COUNT:
        top, left = rng.integers(200, size=2)
        scene = photos[len(pairs) % 3][top : top + 96, left : left + 128].copy()
        rainy, clean = synthesize_pair(scene, rng)
        if cv2.PSNR(rainy, clean) < 32:
            pairs.append((rainy, clean))
    return pairs


@pytest.fixture(scope="session")
def pairs_directory(tmp_path_factory, rainy_pairs):
    """`rainy_pairs` as rain/0.png, clean/0.png and so on. Copy it before modifying it."""
    return write_pairs(tmp_path_factory.mktemp("pairs"), rainy_pairs)
