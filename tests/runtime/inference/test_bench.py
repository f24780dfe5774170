import json

import pytest

from edge_derain.runtime.benchmark.latency import Latency

FAST_OPTIONS = "--size", "50x34", "--seconds", "0.01", "--threads", "1"


def test_latency_includes_outliers():
    latency = Latency.from_durations([0.010] * 98 + [1.010] * 2)
    assert latency == Latency(p50_ms=10, p95_ms=10, p99_ms=1010, frames_per_second=33.33)


def test_bench_json_reports_backend_and_system(
    export_bundle, cli, install_tensorrt, write_system_files
):
    bundle = export_bundle("jetson")
    install_tensorrt()
    zones = {"cpu-thermal": "48500", "gpu-thermal": "51250", "PMIC-Die": "100000", "soc1": ""}
    for index, (name, reading) in enumerate(zones.items()):
        zone = f"sys/class/thermal/thermal_zone{index}"
        write_system_files({f"{zone}/type": f"{name}\n", f"{zone}/temp": f"{reading}\n"})
    write_system_files(
        {
            "proc/device-tree/model": "NVIDIA Jetson Orin Nano\0",
            "proc/cpuinfo": "model name\t: ARMv8 rev 1\nFeatures\t: fp asimd asimddp\n",
            "proc/self/status": "VmPeak:\t 900000 kB\nVmHWM:\t  250000 kB\n",
            "usr/sbin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0",
        }
    )
    status, stdout, _ = cli(
        "bench", "--bundle", bundle, "--precision", "fp16", "--json", *FAST_OPTIONS
    )
    report = json.loads(stdout)
    (result,) = report["results"]

    assert status == 0 and (report["width"], report["height"]) == (50, 34)
    assert {
        "board": "NVIDIA Jetson Orin Nano",
        "processor": "ARMv8 rev 1",
        "int8_instructions": ["asimddp"],
        "power_mode": "15W",
    }.items() <= report["machine"].items()
    assert {
        "backend": "tensorrt",
        "threads": 1,
        "peak_memory_mb": 256,
        "end_celsius": 51.25,
    }.items() <= result.items()
    assert [*result["convolutions"]] == ["fp16"]
    assert [*result["stages"]] == ["network", "image", "sigma"]
    assert (result["reformats"], result["float_layers"]) == (1, ["gate"])
    assert "1 do not state their precision" in result["kernel_note"]


@pytest.mark.parametrize(("budget", "status"), [("1e-6", 1), ("1e9", 0)])
def test_bench_budget_sets_exit_status(export_bundle, cli, budget, status):
    outcome = cli(
        "bench", "--bundle", export_bundle("arm"), "--budget-ms", budget, "--json", *FAST_OPTIONS
    )
    assert outcome.status == status and json.loads(outcome.out)["passed"] == (status == 0)


def test_bench_compare_prints_column_per_precision(export_bundle, cli):
    options = "--compare", "--backend", "onnxruntime", *FAST_OPTIONS
    status, stdout, _ = cli("bench", "--bundle", export_bundle("jetson"), *options)
    assert status == 0
    assert stdout.splitlines()[2].split() == ["onnxruntime", "INT8", "onnxruntime", "FP16"]
    assert "as a fallback for TensorRT; convolutions: " in stdout


def test_bench_times_each_model_and_camera_mode(export_bundle, cli):
    bundle = export_bundle("x86", "realtime", "video")
    options = "bench", "--bundle", bundle, "--backend", "onnxruntime", *FAST_OPTIONS
    results = json.loads(cli(*options, "--json").out)["results"]
    timed = [(result["model"], result["camera"]) for result in results]
    assert timed == [("realtime", None), ("video", "fixed"), ("video", "moving")]
    assert "video" not in cli(*options, "--model", "realtime").out


@pytest.mark.parametrize("size", ["720p", "0x10", "10x-4", "99999x99999", "16000x16000"])
def test_bench_rejects_invalid_size(cli, capsys, size):
    with pytest.raises(SystemExit, match="2"):
        cli("bench", f"--size={size}")
    assert "must be like 1280x720" in capsys.readouterr().err
