"""The public functions, and the examples in docs/python.md."""

import inspect
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.runner import iter_rainy_scene_frames
from lib.video_files import write_video

import edge_derain
from edge_derain import DerainError
from edge_derain.api import training_options
from edge_derain.checkpoints.shipped import find_model
from edge_derain.cli.main import main
from edge_derain.runtime.checks.preservation.metrics import measure_scenes
from edge_derain.runtime.checks.preservation.scenes import render_built_in_scenes
from edge_derain.runtime.commands.program import Commands

DOCS = Path(__file__).parents[1] / "docs"
FUNCTIONS = "check", "drift", "evaluate", "export", "pairs", "quantize", "train"
REDUCED_BUDGETS = {"minutes=5": "steps=3", "minutes=2": "steps=60, batch=16"}


def list_imported_modules(code, *arguments):
    script = f"import sys, edge_derain\n{code}\nprint(*sys.modules)"
    return {*subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()}


def measure_first_scene(open_stream, kind):
    """Shorten what `train` and `quantize` measure. `export` and `check` still use every scene."""
    return measure_scenes(open_stream, kind, render_built_in_scenes(kind)[:1])


def test_python_docs_examples_produce_bundle_that_passes_check(small_probe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGE_DERAIN_CACHE", str(tmp_path / "cache"))  # for the small probes
    monkeypatch.setattr(training_options, "measure_preservation", measure_first_scene)
    shutil.copytree(DOCS / "images", "docs/images")
    write_video(Path("rain.mp4"), iter_rainy_scene_frames(80), fps=25, encoder="libx264")
    examples = "".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.S))
    namespace = {}
    for documented, reduced in REDUCED_BUDGETS.items():
        assert documented in examples
        examples = examples.replace(documented, reduced)
    exec(examples, namespace)

    assert len(namespace["results"]) == 1 and Path("clean.png").exists()
    assert namespace["trained"].steps == 3 and namespace["trained"].initial_validation_psnr_y > 25
    assert edge_derain.Derainer(namespace["quantized"]).video_model.model.name == "site"
    assert namespace["bundle"] == Path("bundles/site")
    assert namespace["checked"].passed and namespace["report"].passed
    for result in namespace["trained"], namespace["checked"], namespace["report"]:
        assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("name", FUNCTIONS)
def test_api_function_accepts_and_documents_command_options(name, monkeypatch):
    monkeypatch.setattr(Commands, "run", lambda commands, arguments: commands)
    options = {action.dest for action in main([])._subparsers.choices[name]._actions}
    function = getattr(edge_derain, name)
    parameters = {*inspect.signature(function).parameters}
    assert parameters - {"report"} == options - {"help", "json"}
    docstrings = function.__doc__ + edge_derain.train.__doc__ + edge_derain.Derainer.__doc__
    assert parameters <= {*re.findall(r"^ +(\w+): ", docstrings, re.M)}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("train", {"steps": 0}, "steps must be above 0"),
        ("train", {"steps": 1.5}, "must be an integer"),
        ("train", {"minutes": float("nan")}, "minutes must be above 0"),
        ("train", {"recipe": "slow"}, "one of fast, paper"),
        ("train", {}, "Give `data`"),
        ("quantize", {"model": "realtime", "device": "tpu"}, "one of cpu, cuda"),
        ("export", {"target": "arm", "data": "a", "clean": "b"}, "not both"),
        ("export", {"target": "arm", "limits": "missing.toml"}, "missing.toml: No such file"),
        ("export", {"target": "arm", "limit": "coverage_90=:95"}, "write 0.95"),
        ("export", {"target": "arm", "model": ["realtime", "balanced"]}, "one of each kind"),
        ("drift", {"bundles": []}, "at least one bundle"),
        ("pairs", {"videos": "missing.mp4"}, "missing.mp4"),
    ],
)
def test_api_function_rejects_invalid_arguments_without_writing(name, arguments, message, tmp_path):
    with pytest.raises(DerainError, match=message):
        getattr(edge_derain, name)(out=tmp_path / "out", **arguments)
    assert not [*tmp_path.iterdir()]


def test_export_rejects_two_models_with_same_name(tmp_path):
    image_model = shutil.copy(find_model("realtime"), tmp_path / "video.safetensors")
    with pytest.raises(DerainError, match="Both models would be called video"):
        edge_derain.export("arm", model=[image_model, "video"], out=tmp_path / "out")


def test_check_accepts_single_size_and_rejects_invalid_sizes(export_bundle):
    verdicts = edge_derain.check(export_bundle(), size=(40, 24)).verdicts
    assert [v.reason[:5] for v in verdicts if v.name == "size"] == ["40x24"]
    for size in "1280x720", (1280,), [(0, 720)], (10**6, 10**6):
        with pytest.raises(DerainError, match="must be"):
            edge_derain.check(export_bundle(), size=size)


def test_derainer_prefers_shipped_name_to_non_bundle_directory(
    export_bundle, rainy_pairs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("realtime").mkdir()
    by_name, by_directory = map(edge_derain.Derainer, ("realtime", export_bundle("x86")))
    np.testing.assert_array_equal(
        by_name(rainy_pairs[0][0]).image, by_directory(rainy_pairs[0][0]).image
    )


def test_import_and_bundle_evaluation_load_no_heavy_modules(export_bundle, pairs_directory):
    assert not {"numpy", "cv2"} & list_imported_modules("")
    code = "edge_derain.evaluate(sys.argv[1], data=sys.argv[2]), edge_derain.Derainer"
    assert not {"torch", "scipy"} & list_imported_modules(
        code, export_bundle("arm"), pairs_directory
    )


def test_export_imports_writers_lazily():
    assert not {"onnx", "onnxsim", "openvino", "flatbuffers"} & list_imported_modules(
        "edge_derain.export"
    )


def test_runner_provides_check_and_explains_missing_functions(export_bundle, tmp_path):
    bundle = export_bundle("arm")
    code = (
        f"import edge_derain; print(edge_derain.check({str(bundle)!r}).passed); edge_derain.train"
    )
    environment = os.environ | {"PYTHONPATH": str(bundle / "run.pyz")}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout == "True\n" and "Install edge-derain" in process.stderr
