"""Running the baseline models, with NumPy pre- and post-processing in preallocated buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.models.prediction import LEVELS_PER_UNIT
from edge_derain.runtime.inference.backends.imports import import_litert, import_openvino
from edge_derain.runtime.inference.backends.onnxruntime import (
    create_cpu_session,
    create_session_options,
)
from edge_derain.runtime.inference.backends.openvino import get_compile_options
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.tables import Tables
from edge_derain.runtime.inference.tiling import Tensors
from speed.convert import ChannelsLast

MID_GREY = 128


class Quantization(NamedTuple):
    """A tensor's quantization parameters: `real = (value - zero_point) * scale`."""

    scale: float = 1
    zero_point: int = 0


@dataclass(frozen=True)
class Session:
    """A model loaded for one frame size. Its tensors are 1 x H x W x C."""

    run: Callable[[Tensors], Sequence[np.ndarray]]
    """Maps the inputs, as floats in quantized units, to the residual and the uncertainty."""
    quantizations: Sequence[Quantization] = (Quantization(),) * 3


Loader = Callable[[Path, int, int, int], Session]
"""Takes the model, the number of threads, the height and the width."""


def load_pytorch(checkpoint: Path, threads: int, height: int, width: int) -> Session:
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    network = ChannelsLast(build_float_network(Checkpoint.load(checkpoint))).to(dtype).eval()

    @torch.inference_mode()
    def run_inference(inputs: Tensors) -> list[np.ndarray]:
        torch.set_num_threads(threads)
        outputs = network(torch.from_numpy(inputs[FRAME]).to(dtype))
        return [output.float().numpy() for output in outputs]

    return Session(run_inference)


def load_onnxruntime(directory: Path, threads: int, height: int, width: int) -> Session:
    model = (directory / "model.onnx").read_bytes()
    session = create_cpu_session(model, height, width, create_session_options(threads))
    return Session(lambda inputs: session.run(None, inputs))


def load_openvino(directory: Path, threads: int, height: int, width: int) -> Session:
    core = import_openvino().Core()
    model = core.read_model(directory / "model.xml")
    model.reshape({port: [1, height, width, port.partial_shape[3]] for port in model.inputs})
    request = core.compile_model(model, "CPU", get_compile_options(threads)).create_infer_request()
    return Session(
        lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
    )


def load_litert(directory: Path, threads: int, height: int, width: int) -> Session:
    path = directory / f"{height}x{width}.tflite"
    interpreter = import_litert().Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    outputs = sorted(interpreter.get_output_details(), key=lambda tensor: -tensor["shape"][-1])
    tensors = [*interpreter.get_input_details(), *outputs]
    image_view, *output_views = (interpreter.tensor(tensor["index"]) for tensor in tensors)

    def run_inference(inputs: Tensors) -> list[np.ndarray]:
        image = inputs[FRAME]
        np.rint(image.clip(-128, 127, out=image), out=image_view(), casting="unsafe")
        interpreter.invoke()
        return [view() for view in output_views]

    return Session(run_inference, [Quantization(*tensor["quantization"]) for tensor in tensors])


class BaselinePipeline:
    """Maps a frame to a `Derained`, as `Derainer` does and with the same sigma lookup."""

    def __init__(self, load: Callable[[int, int], Session], multiple: int, tables: Tables) -> None:
        self._load, self._multiple, self._tables = load, multiple, tables
        self._size = 0, 0

    def __call__(self, frame: np.ndarray, always_on: bool = True) -> Derained:
        """Run the network. `always_on` is unused, since a baseline has no rain detector."""
        return self.run({FRAME: frame})

    def run(self, inputs: Tensors) -> Derained:
        height, width = inputs[FRAME].shape[:2]
        padding = (0, -height % self._multiple), (0, -width % self._multiple), (0, 0)
        if np.any(padding):
            inputs = {name: np.pad(tensor, padding, "symmetric") for name, tensor in inputs.items()}
        padded = inputs[FRAME]
        if self._size != padded.shape[:2]:
            self._size = padded.shape[:2]
            self._session = self._load(*self._size)
            self._inputs = {
                name: np.empty((1, *tensor.shape), np.float32) for name, tensor in inputs.items()
            }
            self._outputs = [np.empty((1, *self._size, depth), np.float32) for depth in (3, 2)]

        input_quantization, *output_quantizations = self._session.quantizations
        gain, buffers = 1 / (LEVELS_PER_UNIT * input_quantization.scale), self._outputs
        for name, buffer in self._inputs.items():
            offset = input_quantization.zero_point - MID_GREY * gain
            _apply_affine(inputs[name], gain, offset, buffer)
        residual, codes = self._session.run(self._inputs)

        def to_uint8(values: np.ndarray, index: int, base: np.ndarray | None) -> np.ndarray:
            scale, zero_point = output_quantizations[index]
            gain, offset = LEVELS_PER_UNIT * scale, MID_GREY if base is None else 0
            levels = _apply_affine(values, gain, offset + 0.5 - zero_point * gain, buffers[index])
            if base is not None:
                levels += base
            return levels.clip(0, 255, out=levels)[0, :height, :width].astype(np.uint8)

        return Derained(to_uint8(residual, 0, padded), to_uint8(codes, 1, None), self._tables)


def _apply_affine(values: np.ndarray, gain: float, offset: float, out: np.ndarray) -> np.ndarray:
    np.multiply(values, np.float32(gain), out=out)
    return np.add(out, np.float32(offset), out=out)
