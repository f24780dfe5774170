"""Preservation of an artifact, in each form in which its bundle can run it."""

from __future__ import annotations

from functools import partial

from edge_derain.runtime.checks.preservation.metrics import (
    Preservation,
    measure_preservation,
    measure_scenes,
)
from edge_derain.runtime.checks.preservation.scenes import render_built_in_scenes
from edge_derain.runtime.checks.scoring import open_stream_like_standalone
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.standalone import get_standalone_file_name


def measure_artifact_preservation(derain: Derainer) -> Preservation:
    """Measure the one artifact of `derain` on the built-in scenes.

    A standalone video model runs the INT8 network without optical flow, so if the bundle has one,
    each metric is the worse of both forms. A standalone image model equals the artifact.
    """
    loaded, file_name = derain.video_model, get_standalone_file_name(VIDEO)
    preservation = measure_preservation(partial(derain.open_stream, always_on=True), loaded.kind)
    is_int8_video = loaded.kind == VIDEO and loaded.backend.artifact.precision == "int8"
    if not is_int8_video or file_name not in loaded.bundle.hashes:
        return preservation
    scenes = (
        scene._replace(description=f"{scene.description}, as {file_name} derains it")
        for scene in render_built_in_scenes(VIDEO)
    )
    open_stream = partial(open_stream_like_standalone, loaded)
    return preservation.merge_with(measure_scenes(open_stream, VIDEO, scenes))
