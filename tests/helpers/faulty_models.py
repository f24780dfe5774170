"""Checkpoints with one known fault each, for the checks to find."""

import json
from dataclasses import replace

import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.quantization.graph import MAX_QUANTIZED_WEIGHT
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import MANIFEST
from edge_derain.runtime.inference.temporal.changes import CHANGES

COARSE_LAYER = "stem_0"


def load_valid_checkpoint():
    return Checkpoint.load(find_model("realtime"))


def make_scaled_width_checkpoint(factor):
    checkpoint = load_valid_checkpoint()
    scaled = {name: checkpoint.calibration[name] * factor for name in ("int8/alpha", "int8/sigma")}
    return replace(checkpoint, calibration={**checkpoint.calibration, **scaled})


def make_constant_codes_checkpoint():
    """The uncertainty head ignores its input, and predicts about 2 levels everywhere."""
    checkpoint = load_valid_checkpoint()
    graph = checkpoint.quantized
    head = graph.get_scale_source(graph[graph.uncertainty])
    return _with_node(checkpoint, head, weight=head.weight * 0, bias=np.zeros_like(head.bias))


def make_coarse_layer_checkpoint():
    checkpoint = load_valid_checkpoint()
    stem = checkpoint.quantized[COARSE_LAYER]
    return _with_node(checkpoint, stem, scale=stem.scale * 128)


def make_erasing_checkpoint(*, only_int8):
    """A video model that takes whatever appears or moves for rain, which lasts for one frame.

    Its first layers read the difference from the previous result instead of the next frame.
    """

    def ignore_next_frame(weight):
        weight = weight.astype(np.float32)
        weight[:, 0] += weight[:, 2:].sum(axis=1)
        weight[:, 2:] = 0
        return weight

    checkpoint = Checkpoint.load(find_model("video"))
    for node in checkpoint.quantized.nodes:
        if CHANGES in node.inputs:
            weight = ignore_next_frame(node.dequantize_weight())
            peaks = np.abs(weight).max(axis=(1, 2, 3))
            scale = np.maximum(peaks / MAX_QUANTIZED_WEIGHT, node.weight_scale)
            levels = np.round(weight / scale[:, None, None, None]).astype(np.int8)
            checkpoint = _with_node(checkpoint, node, weight=levels, weight_scale=scale)
    if only_int8:
        return checkpoint
    names = "change_stem.weight", "estimates.0.weight"
    weights = {
        name: ignore_next_frame(checkpoint.weights[name]).astype(np.float16) for name in names
    }
    return replace(checkpoint, weights=checkpoint.weights | weights)


def rewrite_bundle_file(bundle, name, content):
    """Replace a bundle file and update its hash, so that only a metric can detect the change."""
    (bundle.directory / name).write_bytes(content)
    manifest = json.loads((bundle.directory / MANIFEST).read_text())
    manifest["hashes"][name] = compute_sha256(content)
    (bundle.directory / MANIFEST).write_text(json.dumps(manifest))


def _with_node(checkpoint, node, **changes):
    graph = checkpoint.quantized
    nodes = tuple(replace(n, **changes) if n is node else n for n in graph.nodes)
    return replace(checkpoint, quantized=replace(graph, nodes=nodes))
