"""Quantizing a float checkpoint with the baseline tools. This runs in their own environment.

python -m speed.convert TOOL CHECKPOINT CALIBRATION.npz DIRECTORY [HEIGHTxWIDTH ...]

Every model has channels-last inputs and outputs, the layout that all three runtimes compute in.
Only LiteRT's models have a fixed size, so only it uses the sizes. CALIBRATION.npz has the samples
of each input by name. Only NNCF converts a network with two inputs.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.runtime.inference.backends.imports import import_onnxruntime, import_openvino
from edge_derain.runtime.inference.bundle import FRAME

Shape = tuple[int, ...]
Sample = dict[str, np.ndarray]


class ChannelsLast(nn.Module):
    """The two outputs that deployment needs, with N x H x W x C on both sides."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, frame: Tensor, changes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        inputs = (tensor.permute(0, 3, 1, 2) for tensor in (frame, changes) if tensor is not None)
        residual, uncertainty, *_ = self.network(*inputs)
        return residual.permute(0, 2, 3, 1), uncertainty.permute(0, 2, 3, 1)


def quantize_with_onnxruntime(
    network: nn.Module, samples: list[Sample], directory: Path, _: list[Shape]
) -> None:
    import_onnxruntime()
    from onnxruntime import quantization

    feeds = iter(samples)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model = _to_onnx(network, samples[0], Path(temporary_directory))
        quantization.quant_pre_process(model, model, skip_symbolic_shape=True)
        quantization.quantize_static(
            model,
            directory / "model.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def quantize_with_nncf(
    network: nn.Module, samples: list[Sample], directory: Path, _: list[Shape]
) -> None:
    openvino = import_openvino()
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    with tempfile.TemporaryDirectory() as temporary_directory:
        model = openvino.convert_model(_to_onnx(network, samples[0], Path(temporary_directory)))
        quantized = nncf.quantize(
            model,
            nncf.Dataset(samples),
            preset=nncf.QuantizationPreset.PERFORMANCE,
            subset_size=len(samples),
        )
        openvino.save_model(quantized, directory / "model.xml", compress_to_fp16=False)


def quantize_with_litert_torch(
    network: nn.Module, samples: list[Sample], directory: Path, sizes: list[Shape]
) -> None:
    import litert_torch
    from ai_edge_quantizer import Quantizer, recipe
    from ai_edge_quantizer.utils.qsv_utils import min_max_update

    def convert_to_tflite(shape: Shape) -> bytes:
        return bytes(litert_torch.convert(network, (torch.zeros(shape),)).model_content())

    def make_quantizer(model: bytes) -> Quantizer:
        return Quantizer(bytearray(model), recipe.static_wi8_ai8())

    # Given several images at once it averages their ranges, which clips the extremes.
    calibration_model, ranges = convert_to_tflite(samples[0][FRAME].shape), dict[str, Any]()
    for sample in samples:
        feed = {"serving_default": [{"args_0": sample[FRAME]}]}
        for name, sample_range in (
            make_quantizer(calibration_model).calibrate(feed, num_threads=1).items()
        ):
            ranges[name] = min_max_update(ranges.get(name, sample_range), sample_range)

    # Calibrating at 1080p would take over 20 GB, so every size gets these ranges.
    for height, width in sizes:
        model = convert_to_tflite((1, height, width, 3))
        layers = zip(
            _group_tensors_by_layer(model), _group_tensors_by_layer(calibration_model), strict=True
        )
        renamed = {
            name: ranges[calibration_names[0]]
            for names, calibration_names in layers
            for name in names
        }
        quantized = make_quantizer(model).quantize(renamed, enable_progress_report=False)
        quantized.export_model(directory / f"{height}x{width}.tflite", overwrite=True)


def _group_tensors_by_layer(content: bytes) -> list[list[str]]:
    """Return the tensor names of the input and of each layer, with their reshapes and transposes.

    The layers are the same at every size, but the names and the layout operators are not.
    """
    from ai_edge_litert.schema_py_generated import BuiltinOperator, ModelT

    model = ModelT.InitFromPackedBuf(content)
    (graph,) = model.subgraphs
    layers = [[graph.inputs[0]]]
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        if code in (BuiltinOperator.RESHAPE, BuiltinOperator.TRANSPOSE):
            next(layer for layer in layers if operator.inputs[0] in layer).append(
                operator.outputs[0]
            )
        else:
            layers.append([operator.outputs[0]])
    return [[graph.tensors[index].name.decode() for index in layer] for layer in layers]


def _to_onnx(network: nn.Module, sample: Sample, directory: Path) -> Path:
    path = directory / "float.onnx"
    torch.onnx.export(
        network,
        tuple(map(torch.from_numpy, sample.values())),
        path,
        input_names=[*sample],
        output_names=["residual", "uncertainty"],
        dynamic_axes={name: {1: "height", 2: "width"} for name in sample},
        dynamo=False,
    )
    return path


TOOLS: dict[str, Callable[[nn.Module, list[Sample], Path, list[Shape]], None]] = {
    "quantize_static": quantize_with_onnxruntime,
    "nncf": quantize_with_nncf,
    "litert_torch": quantize_with_litert_torch,
}


def main(tool: str, checkpoint: str, calibration: str, directory: str, *sizes: str) -> None:
    network = ChannelsLast(build_float_network(Checkpoint.load(Path(checkpoint)))).eval()
    # litert-torch 0.10 confuses filters that are stored channels-last.
    network.to(memory_format=torch.contiguous_format)
    shapes = [tuple(map(int, size.split("x"))) for size in sizes]
    with np.load(calibration) as stacks:
        samples = [{name: stacks[name][i] for name in stacks} for i in range(len(stacks[FRAME]))]
    TOOLS[tool](network, samples, Path(directory), shapes)


if __name__ == "__main__":
    main(*sys.argv[1:])
