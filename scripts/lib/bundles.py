"""Minimal bundles for benchmarks, which take about a second to write."""

from pathlib import Path

from edge_derain.bundling.runner import pack_runner
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.formats.artifacts import add_file, describe_model, write_artifact
from edge_derain.runtime.inference.bundle import MANIFEST, RUNNER, Bundle

RUNTIMES = {  # display name of the runtime: (backend, artifact format)
    "OpenVINO": ("openvino", "openvino-int8"),
    "LiteRT on x86": ("litert", "tflite-int8"),
    "ONNX Runtime": ("onnxruntime", "onnxruntime-int8"),
}


def write_benchmark_bundle(checkpoint: Checkpoint, name: str, directory: Path) -> Bundle:
    """Write the runner, and each runtime's artifact as `export` does, but no probe or report."""
    assert checkpoint.quantized is not None
    backends, formats = zip(*RUNTIMES.values(), strict=True)
    model = describe_model(checkpoint, name)
    bundle = Bundle(directory, "cpu", [*backends], [model], hashes={})
    for artifact_format in formats:
        artifact = write_artifact(bundle, model, checkpoint, artifact_format, checkpoint.quantized)
        model.artifacts.append(artifact)
    add_file(bundle, RUNNER, pack_runner())
    (directory / MANIFEST).write_bytes(bundle.to_manifest())
    return bundle
