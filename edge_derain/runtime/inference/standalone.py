"""Running a standalone model as an application would, so that it can be checked."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, NamedTuple

import numpy as np

from edge_derain.runtime.inference.backends.imports import import_onnxruntime, import_openvino
from edge_derain.runtime.inference.backends.onnxruntime import create_session_options
from edge_derain.runtime.inference.backends.openvino import get_compile_options
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.tiling import Tensors

IMAGE_OUTPUT, SIGMA, STATE, NEXT_STATE = "image", "sigma", "state", "next_state"


def get_standalone_file_name(kind: str) -> str:
    """Return the path within a bundle of the standalone model for images or for video."""
    return f"standalone/{kind}.onnx"


class OnnxSession(NamedTuple):
    """An ONNX model with static shapes, compiled for the CPU."""

    input_shapes: dict[str, tuple[int, ...]]
    run: Callable[[Tensors], Tensors]

    @classmethod
    def from_onnxruntime(cls, content: bytes, threads: int) -> OnnxSession:
        options, providers = create_session_options(threads), ["CPUExecutionProvider"]
        session = import_onnxruntime().InferenceSession(content, options, providers)
        names = [output.name for output in session.get_outputs()]
        return cls(
            {tensor.name: tuple(tensor.shape) for tensor in session.get_inputs()},
            lambda inputs: dict(zip(names, session.run(names, inputs))),
        )

    @classmethod
    def from_openvino(cls, content: bytes, threads: int) -> OnnxSession:
        core = import_openvino().Core()
        compiled = core.compile_model(core.read_model(content), "CPU", get_compile_options(threads))
        request = compiled.create_infer_request()

        def run(inputs: Tensors) -> Tensors:
            outputs = request.infer(inputs, share_inputs=True)
            return {name: outputs[port] for port in compiled.outputs for name in port.names}

        return cls({port.any_name: tuple(port.shape) for port in compiled.inputs}, run)


def run_standalone(
    session: OnnxSession, frames: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the image and the sigma map of each frame."""
    if STATE not in session.input_shapes:
        for frame in frames:
            outputs = session.run({FRAME: frame[None]})
            yield outputs[IMAGE_OUTPUT][0], outputs[SIGMA][0]
        return
    state = np.zeros(session.input_shapes[STATE], np.uint8)
    for index, frame in enumerate(_repeat_last_frame(frames)):
        outputs = session.run({FRAME: frame[None], STATE: state})
        state = outputs[NEXT_STATE]
        if index:
            yield outputs[IMAGE_OUTPUT][0], outputs[SIGMA][0]


def _repeat_last_frame(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    frame = None
    for frame in frames:
        yield frame
    if frame is not None:
        yield frame
