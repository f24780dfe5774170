import json
import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def run_doctor(cli):
    def run_command(*options):
        status, stdout, _ = cli("doctor", "--json", *options)
        return status, {finding["subject"]: finding for finding in json.loads(stdout)}

    return run_command


def test_doctor_lists_runtimes_without_building_bundle(run_doctor, compiled_cache_directory):
    status, findings = run_doctor()
    assert status == 0 and not (compiled_cache_directory.parent / "bundles").exists()
    assert {findings[name]["status"] for name in ("openvino", "onnxruntime", "litert")} == {"ok"}
    assert findings["--device CPU"]["detail"].endswith("with openvino")


def test_doctor_reports_jetson_gpu(export_bundle, run_doctor, fake_jetson, install_tensorrt):
    install_tensorrt()
    status, findings = run_doctor("--bundle", export_bundle("jetson"))
    assert status == 0 and findings["gpu"]["detail"] == "Orin, compute capability 8.7"
    assert "realtime will run with TensorRT 10.3.0" in findings["bundle"]["detail"]
    assert "hides JetPack's OpenCV" in findings["conflict"]["detail"]  # ours is a wheel


def test_doctor_fails_on_jetson_without_tensorrt(
    export_bundle, run_doctor, fake_jetson, block_imports
):
    block_imports("tensorrt")
    status, findings = run_doctor("--bundle", export_bundle("jetson"))
    assert status == 1 and "--system-site-packages" in findings["bundle"]["detail"]


def test_doctor_fails_on_corrupt_bundle(export_bundle, run_doctor, tmp_path):
    bundle = shutil.copytree(export_bundle("arm"), tmp_path / "bundle")
    (bundle / "requirements.txt").write_text("")
    status, findings = run_doctor("--bundle", bundle)
    assert status == 1 and "requirements.txt has changed" in findings["bundle"]["detail"]


def test_doctor_warns_of_conflicting_packages_and_unwritable_cache(
    run_doctor, tmp_path, monkeypatch
):
    (tmp_path / "onnxruntime_gpu-1.20.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.20.dist-info/METADATA").write_text("Name: onnxruntime-gpu")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cache").touch()
    status, findings = run_doctor()
    assert (
        status == 0 and "pip uninstall onnxruntime onnxruntime-gpu" in findings["conflict"]["fix"]
    )
    assert findings["cache"]["status"] == "warning"


def test_doctor_runs_without_dependencies(export_bundle):
    command = [sys.executable, "-IS", export_bundle("arm") / "run.pyz", "doctor"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 1 and "Traceback" not in completed.stderr
    assert "pip install --upgrade numpy" in completed.stdout


def test_doctor_names_fix_for_opencv_that_needs_newer_numpy(export_bundle, tmp_path):
    """The OpenCV 4.8.1 wheel raises this error with NumPy 1.21."""
    (tmp_path / "cv2.py").write_text("raise TypeError('_DTypeMeta object is not subscriptable')")
    command = [sys.executable, export_bundle("arm") / "run.pyz", "doctor"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    completed = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert completed.returncode == 1 and "Traceback" not in completed.stderr
    assert "pip install --upgrade numpy opencv-python-headless" in completed.stdout


def test_doctor_warns_of_missing_video_dependency(export_bundle, run_doctor, block_imports):
    bundle = export_bundle("arm")
    block_imports("av")
    status, findings = run_doctor("--bundle", bundle)
    assert status == 0 and findings["bundle"]["status"] == "ok"
    assert (
        findings["av"]["status"] == "warning"
        and "pip install --upgrade av" in findings["av"]["fix"]
    )
