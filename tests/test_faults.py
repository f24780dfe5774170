"""Full and read-only disks, no home directory, shared caches and killed processes."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.runner import UNPRIVILEGED_PREFIX, iter_rainy_scene_frames, wait_until
from lib.video_files import write_video

from edge_derain.api import default_bundle
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.runtime.inference.bundle import Bundle

SMALL_BATCH_OPTIONS = "--crop", 32, "--batch", 2
WRITING_COMMANDS = "train", "quantize", "export", "drift", "pairs", "run"
RUN_EACH_COMMAND = """
import contextlib, io, json, sys
from edge_derain.cli.main import main

results = {}
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as stderr, contextlib.redirect_stdout(None):
        results[name] = main(arguments), stderr.getvalue()
print(json.dumps(results))
"""

pytestmark = pytest.mark.usefixtures("skip_training_preservation")


def start_cli(*arguments):
    command = [*UNPRIVILEGED_PREFIX, sys.executable, "-m", "edge_derain", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def list_non_empty_files(directory):
    return {path for path in directory.rglob("*") if path.is_file() and path.stat().st_size}


@contextmanager
def simulate_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def command_arguments(export_bundle, pairs_directory, tmp_path_factory):
    """The arguments of each command that writes files, without --out."""
    video = write_video(
        tmp_path_factory.mktemp("footage") / "site.mkv", [*iter_rainy_scene_frames(61)]
    )
    one_step_options = "--data", pairs_directory, "--steps", 1, *SMALL_BATCH_OPTIONS
    return {
        "train": ("train", "--model", "realtime", *one_step_options),
        "quantize": ("quantize", "realtime", *one_step_options),
        "export": ("export", "--model", "realtime", "--target", "arm"),
        "drift": ("drift", export_bundle("arm"), "--data", pairs_directory),
        "pairs": ("pairs", video),
        "run": ("run", pairs_directory / "rain", "--bundle", export_bundle("arm")),
    }


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_command_on_full_disk_reports_one_error_and_leaves_no_partial_file(
    cli, command_arguments, small_probe, tmp_path, command
):
    with simulate_full_disk():
        result = cli(*command_arguments[command], "--out", tmp_path / "out")
    assert result.status == 2
    assert result.err.count("error:") == 1
    assert "File too large" in result.err or "Free some space" in result.err
    assert not [path for path in list_non_empty_files(tmp_path) if "tfevents" not in path.name]


@pytest.fixture(scope="module")
def read_only_results(command_arguments, tmp_path_factory):
    """A read-only directory, and each command's status and stderr when it writes there.

    They share one unprivileged process, because most of the time goes to importing PyTorch.
    """
    directory = tmp_path_factory.mktemp("read_only")
    directory.chmod(0o500)
    commands = {
        name: [*map(str, (*arguments, "--out", directory / "out"))]
        for name, arguments in command_arguments.items()
    }
    command = [*UNPRIVILEGED_PREFIX, sys.executable, "-c", RUN_EACH_COMMAND, json.dumps(commands)]
    return directory, json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_command_reports_read_only_directory_before_training(read_only_results, command):
    directory, results = read_only_results
    status, stderr = results[command]
    assert status == 2 and "Traceback" not in stderr and "Training" not in stderr
    assert f"error: {directory}" in stderr and "Permission denied" in stderr


def test_export_replaces_read_only_bundle_and_removes_staging_directories(
    export_bundle, command_arguments, tmp_path
):
    output_path = shutil.copytree(export_bundle("x86"), tmp_path / "out")
    subprocess.run(["chmod", "-R", "a-w", output_path], check=True)
    with start_cli(*command_arguments["export"], "--out", output_path) as process:
        process.communicate()
    assert process.returncode == 0 and Bundle.open(output_path).target == "arm"
    assert [*filter(Path.is_dir, tmp_path.iterdir())] == [output_path]


def test_export_keeps_bundle_with_edited_file(cli, export_bundle, command_arguments, tmp_path):
    unit_path = shutil.copytree(export_bundle("x86"), tmp_path / "out") / "derain@.service"
    unit_path.write_text("edited")
    result = cli(*command_arguments["export"], "--out", tmp_path / "out")
    assert result.status == 2 and f"{unit_path} has changed" in result.err
    assert unit_path.read_text() == "edited"


def test_export_recovers_after_being_killed(
    cli, export_bundle, command_arguments, small_probe, tmp_path
):
    output_path = shutil.copytree(export_bundle("x86"), tmp_path / "out")
    with start_cli(*command_arguments["export"], "--out", output_path) as process:
        wait_until(lambda: any(tmp_path.glob(".out.new/*.tflite")))
        process.kill()
    assert cli("check", "--bundle", output_path, "--backend", "openvino").status == 0
    assert cli(*command_arguments["export"], "--out", output_path).status == 0
    assert [*filter(Path.is_dir, tmp_path.iterdir())] == [output_path]


def test_quantize_resumes_after_interrupt(cli, pairs_directory, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    output_path = tmp_path / "int8.safetensors"
    options = "--data", pairs_directory, "--steps", 3, *SMALL_BATCH_OPTIONS
    command = "quantize", "realtime", *options, "--out", output_path
    with monkeypatch.context() as patch:
        patch.setattr("edge_derain.training.loop.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr("edge_derain.training.monitor.Monitor.validate", raise_interrupt)
        assert cli(*command).status == 130 and not output_path.exists()
    assert "Resumed at step 1" in cli(*command).err
    assert Checkpoint.load(output_path).provenance[-1]["steps"] == 3 and [*tmp_path.iterdir()] == [
        output_path
    ]


def test_quantize_and_export_accept_one_grey_pair_among_os_metadata_files(cli, tmp_path):
    for subdirectory, level in ("rain", 120), ("clean", 100):
        (tmp_path / subdirectory).mkdir()
        cv2.imwrite(str(tmp_path / subdirectory / "a.PNG"), np.full((9, 11), level, np.uint8))
        for name in ".DS_Store", "._a.PNG", "Thumbs.db":
            (tmp_path / subdirectory / name).write_text("metadata")
    model, data = tmp_path / "int8.safetensors", ("--data", tmp_path)
    source_options = *data, "--clean", tmp_path / "clean", *SMALL_BATCH_OPTIONS
    assert cli("quantize", "realtime", *source_options, "--steps", 1, "--out", model).status == 0
    options = "--target", "arm", "--out", tmp_path / "bundle"
    result = cli("export", "--model", model, *data, *options)
    assert "Wrote" in result.out and result.status in (0, 1)  # 99 pixels may fail the report


class TestDefaultBundle:
    @pytest.fixture
    def run_arguments(self, pairs_directory, small_probe, tmp_path, monkeypatch):
        monkeypatch.setenv("EDGE_DERAIN_CACHE", str(tmp_path / "cache"))
        return "run", pairs_directory / "rain/0.png", "--model", "realtime", "--out"

    def test_default_bundle_is_built_once_concurrently_and_rebuilt_when_corrupt(
        self, cli, run_arguments, tmp_path, monkeypatch
    ):
        processes = [start_cli(*run_arguments, tmp_path / f"{index}.png") for index in range(2)]
        assert "".join(process.communicate()[1] for process in processes).count("Building") == 1
        assert [process.returncode for process in processes] == [0, 0]

        (manifest,) = tmp_path.glob("cache/bundles/*/manifest.json")
        manifest.write_text("{")
        unused, user_directory = (
            manifest.parent.with_name(f"old-{manifest.parent.name}"),
            "cache/bundles/x86",
        )
        unused.mkdir()
        (tmp_path / user_directory).mkdir()
        monkeypatch.setattr(default_bundle, "MAX_CACHED_BUNDLE_COUNT", 1)
        assert cli(*run_arguments, tmp_path / "2.png").status == 0
        assert len({path.read_bytes() for path in tmp_path.glob("?.png")}) == 1
        assert not unused.exists() and (tmp_path / user_directory).exists()

    def test_default_bundle_on_jetson_has_jetson_target(self, small_probe, tmp_path, monkeypatch):
        (tmp_path / "etc").mkdir()
        (tmp_path / "etc/nv_tegra_release").write_text("# R36")
        monkeypatch.setattr("edge_derain.runtime.system_info.ROOT", tmp_path)
        assert Bundle.open(default_bundle.get_or_build_bundle(["realtime"])).target == "jetson"

    def test_default_bundle_needs_no_home_directory(
        self, cli, run_arguments, tmp_path, monkeypatch
    ):
        def raise_no_home():
            raise RuntimeError("Could not determine home directory.")

        monkeypatch.setenv("EDGE_DERAIN_CACHE", "")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(Path, "home", raise_no_home)
        result = cli(*run_arguments, tmp_path / "clean.png")
        assert result.status == 0 and "Set EDGE_DERAIN_CACHE" in result.err
