"""FP32 ONNX for a network that the quantized graph cannot express, traced at a fixed size."""

import io
import warnings
from dataclasses import dataclass
from functools import cached_property

import onnx
import onnxsim
import torch
from torch import Tensor, nn

from edge_derain.formats.onnx_builder import serialize_model
from edge_derain.formats.options import DEFAULT_OPTIONS, WriteOptions
from edge_derain.formats.tensorrt_rules import MAX_IR_VERSION, find_tensorrt_float_violations
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.runtime.errors import CheckFailedError
from edge_derain.runtime.inference.bundle import FRAME, RESIDUAL, UNCERTAINTY

# The first with GridSample, and the last without LayerNormalization, which TensorRT 8.5 lacks.
OPSET = 16


class _ByteInterface(nn.Module):
    """TensorRT takes uint8 only through a cast, so casts come first and last."""

    def __init__(self, network: nn.Module, residual_zero: int) -> None:
        super().__init__()
        self.network, self.zeros = network, (residual_zero, LEVELS_PER_UNIT)

    def forward(self, frame: Tensor) -> tuple[Tensor, ...]:
        prediction = self.network(frame.float().permute(0, 3, 1, 2) / LEVELS_PER_UNIT - 1)
        # The cast truncates and is undefined outside a byte's range: add a half and clip first.
        return tuple(
            (values * LEVELS_PER_UNIT + (zero + 0.5)).clamp(0, 255).permute(0, 2, 3, 1).byte()
            for values, zero in zip(prediction[:2], self.zeros, strict=True)
        )


@dataclass(frozen=True)
class TracedNetwork:
    """The source of the FP32 formats: a network and its ONNX trace at `side` x `side`."""

    network: nn.Module
    side: int
    residual_zero: int

    @cached_property
    def model(self) -> onnx.ModelProto:
        content = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # that sizes become constants
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.onnx.export(
                _ByteInterface(self.network, self.residual_zero).eval(),
                (torch.zeros(1, self.side, self.side, 3, dtype=torch.uint8),),
                content,  # type: ignore[arg-type]
                input_names=[FRAME],
                output_names=[RESIDUAL, UNCERTAINTY],
                opset_version=OPSET,
                dynamo=False,  # the newer exporter starts at opset 18
            )
        model, _ = onnxsim.simplify(onnx.load_from_string(content.getvalue()))
        model.ir_version = MAX_IR_VERSION  # onnxsim may increase it
        return model


def write_onnx_fp32(traced: TracedNetwork, options: WriteOptions = DEFAULT_OPTIONS) -> list[bytes]:
    return [serialize_model(traced.model, options.metadata)]


def write_tensorrt_fp32(
    traced: TracedNetwork, options: WriteOptions = DEFAULT_OPTIONS
) -> list[bytes]:
    if violations := find_tensorrt_float_violations(traced.model):
        raise CheckFailedError("TensorRT would not run this model: " + "; ".join(violations))
    return write_onnx_fp32(traced, options)
