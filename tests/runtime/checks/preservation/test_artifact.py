"""Preservation of a bundle's standalone video model."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge_derain.runtime.checks.preservation import artifact


def make_stream(filter_frame):
    def run_clip(frames):
        return [SimpleNamespace(image=filter_frame(frame)) for frame in frames]

    return SimpleNamespace(run_clip=run_clip)


@pytest.mark.parametrize(
    ("file_name", "precision", "is_erased"),
    [
        ("standalone/video.onnx", "int8", True),
        ("standalone/video.onnx", "fp16", False),
        ("standalone/image.onnx", "int8", False),
    ],
)
def test_harm_without_optical_flow_counts_only_with_standalone_video_model(
    monkeypatch, file_name, precision, is_erased
):
    loaded = SimpleNamespace(
        kind="video",
        bundle=SimpleNamespace(hashes={file_name: ""}),
        backend=SimpleNamespace(artifact=SimpleNamespace(precision=precision)),
    )
    derain = SimpleNamespace(video_model=loaded, open_stream=lambda always_on: make_stream(np.copy))
    monkeypatch.setattr(
        artifact, "open_stream_like_standalone", lambda _: make_stream(np.zeros_like)
    )
    preservation = artifact.measure_artifact_preservation(derain)
    assert preservation.metrics["figure_contrast"] == (0 if is_erased else 1)
    assert (file_name in preservation.worst_cases["figure_contrast"].description) == is_erased
