"""Inference with a PyTorch network on one 8-bit frame of any size."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from edge_derain.models.architectures import Architecture
from edge_derain.models.prediction import from_bytes, to_bytes
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.runtime.inference.tiling import Tensors, run_tiled

Predictor = Callable[[Tensors], tuple[np.ndarray, np.ndarray]]
"""Maps a frame's named inputs to the image (H x W x 3) and the codes (H x W x 2), all uint8."""

# A float network needs about 1 KB per pixel. As with artifacts, frames up to 1080p are not tiled.
MAX_TILE_PIXELS = 1920 * 1088


def make_predictor(network: nn.Module, architecture: Architecture) -> Predictor:
    """Return a function that runs `network` on any size, padded or in tiles as the runtime does."""
    device = next(network.parameters()).device

    @torch.no_grad()
    def run_tile(tile: Tensors) -> Tensors:
        inputs = [
            from_bytes(torch.tensor(tile[name][None], device=device))
            for name in architecture.inputs
        ]
        prediction = network(*inputs)
        outputs = {"image": inputs[0] + prediction.residual, "codes": prediction.uncertainty}
        return {name: to_bytes(values)[0].cpu().numpy() for name, values in outputs.items()}

    def predict_frame(inputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        outputs = run_tiled(run_tile, inputs, architecture.describe(), MAX_TILE_PIXELS)
        return np.ascontiguousarray(outputs["image"]), np.ascontiguousarray(outputs["codes"])

    return predict_frame


def open_stream(predict: Predictor, kind: str, tables: Tables) -> Stream:
    """Return a stream that calls `predict` on every frame, in place of a `Derainer`'s artifact."""
    model = FunctionModel(lambda inputs: Derained(*predict(inputs), tables), kind)
    return Stream(model, always_on=True)
