"""The package as a user gets it: from a wheel, outside the checkout, following the tutorial."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers.runner import read_frames
from make_demo_video import FRAME_COUNT, write_demo_video

from edge_derain.cli.main import main
from edge_derain.runtime.commands import device
from edge_derain.runtime.commands.program import Commands

REPOSITORY = Path(__file__).parents[1]
REDUCED_BUDGETS = {
    "--minutes 5": "--steps 3",
    "--minutes 2": "--steps 60 --batch 16",
    " bench ": " bench --seconds 0.1 ",
}
# Shell code of fake interpreters, which are called as `python -c CODE`.
SUPPORTED_PYTHON = f'exec {shlex.quote(sys.executable)} "$@"'
NEWER_PYTHON = f'exec {shlex.quote(sys.executable)} -c "import sys; sys.version_info = 3, 15; $2"'


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")  # a build writes to its working directory
    for name in "edge_derain", "targets", "calibration":
        shutil.copytree(REPOSITORY / name, source / name)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(REPOSITORY / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def test_wheel_has_one_top_level_package_and_every_module(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"edge_derain"}
    modules = REPOSITORY.glob("edge_derain/**/*.py")
    assert {path.relative_to(REPOSITORY).as_posix() for path in modules} <= names


@pytest.fixture
def run_installed(wheel, tmp_path):
    """Runs a command in `tmp_path`, with the wheel before the checkout on the import path."""
    site = tmp_path / "site-packages"
    install = "install", "--no-deps", "--no-index", "--target", site, wheel
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    path = os.pathsep.join(
        map(str, [site / "bin", Path(sys.executable).parent, os.environ["PATH"]])
    )
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": path}
    return lambda *command: subprocess.check_output(
        command, cwd=tmp_path, env=environment, text=True
    )


def read_code_blocks(page_name, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (REPOSITORY / page_name).read_text(), re.S | re.M
    )


def test_tutorial_works_from_wheel(run_installed, tmp_path):
    write_demo_video(tmp_path / "rain.mp4")
    script = "".join(read_code_blocks("docs/tutorial.md", "sh"))
    for documented, reduced in REDUCED_BUDGETS.items():
        assert documented in script
        script = script.replace(documented, reduced)
    run_installed("bash", "-ec", script)

    report = json.loads((tmp_path / "report/report.json").read_text())
    assert not report["failures"] and len(report["devices"]) == 2
    assert [bundle["target"] for bundle in report["bundles"]] == ["jetson", "x86", "arm"]
    assert len(read_frames(tmp_path / "clean.mp4")) == FRAME_COUNT

    (example,) = read_code_blocks("docs/tutorial.md", "python")
    output = run_installed("python", "-c", f"{example}print(image.shape, (image != frame).any())")
    assert output == "(1, 192, 320, 3) True\n"
    module_path = run_installed("python", "-c", "import edge_derain; print(edge_derain.__file__)")
    assert module_path.startswith(str(tmp_path / "site-packages"))


def test_readme_pipeline_is_covered_by_tutorial():
    """`.ci/run` runs the first block. Each later command is a subsequence of a tutorial command."""
    _, pipeline = read_code_blocks("README.md", "sh")
    activation, *commands = pipeline.splitlines()
    assert f"`{activation}`" in (REPOSITORY / "docs/tutorial.md").read_text()
    tutorial = "".join(read_code_blocks("docs/tutorial.md", "sh"))
    assert commands
    for command in commands:
        pattern = " (.* )?".join(map(re.escape, shlex.split(command, comments=True)))
        assert re.search(f"^{pattern}( |$)", tutorial, re.M), command


@pytest.fixture
def run_find_python(tmp_path):
    """Runs find_python.sh with only `programs`, a mapping of names to shell code, on the PATH."""
    for name in "bash", "dirname":
        (tmp_path / name).symlink_to(shutil.which(name))

    def run_script(programs, **environment):
        for name, code in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
            (tmp_path / name).chmod(0o755)
        return subprocess.run(
            REPOSITORY / "scripts/find_python.sh",
            env={"PATH": str(tmp_path), **environment},
            capture_output=True,
            text=True,
        )

    return run_script


@pytest.mark.parametrize(
    "programs",
    [
        {"python3": SUPPORTED_PYTHON},
        {"python3": NEWER_PYTHON, "python3.14": SUPPORTED_PYTHON},
        {"python3": NEWER_PYTHON, "uv": f'[ "$4" = 3.14 ] && shift 5 && {SUPPORTED_PYTHON}'},
    ],
    ids=["python3", "python3.14", "uv"],
)
def test_find_python_prints_supported_interpreter(run_find_python, programs):
    result = run_find_python(programs)
    assert (result.returncode, result.stdout) == (0, f"{sys.executable}\n")


@pytest.mark.parametrize(
    ("environment", "message"),
    [({"PYTHON": "python3"}, "PYTHON=python3 is not Python 3.14"), ({}, "uv could not get")],
)
def test_find_python_fails_without_supported_interpreter(run_find_python, environment, message):
    result = run_find_python({"python3": NEWER_PYTHON, "uv": "exit 1"}, **environment)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize("program", [main, device.main])
def test_help_examples_parse(program, monkeypatch):
    monkeypatch.setattr(Commands, "run", lambda commands, arguments: commands)
    commands = program([])
    for parser in commands.parser, *commands._subparsers.choices.values():
        _, example = parser.format_help().split(f"example:\n  {commands.parser.prog} ")
        assert commands.parser.parse_args(shlex.split(example)).execute


def test_help_imports_no_heavy_modules():
    script = "import sys, edge_derain.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "cv2", "scipy"} & {*loaded}
