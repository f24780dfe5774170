"""Running a newly written artifact in its real runtime, and comparing it with PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.data.synthetic.rain import render_rainy_clip
from edge_derain.data.synthetic.rain_presets import DISTANT, MIDDLE, RainPreset
from edge_derain.evaluation.predictors import capture_network_inputs
from edge_derain.formats.artifacts import (
    build_graph,
    make_reference_predictor,
    open_workstation_derainer,
)
from edge_derain.quantization.graph import Graph
from edge_derain.runtime.checks.frame_sizes import tile_to_shape
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.checks.standalone import check_standalone
from edge_derain.runtime.checks.verdicts import FAIL
from edge_derain.runtime.errors import CheckFailedError
from edge_derain.runtime.inference.bundle import FRAME, Artifact, Bundle, Model
from edge_derain.runtime.inference.standalone import OnnxSession, get_standalone_file_name
from edge_derain.runtime.inference.tiling import Tensors

if TYPE_CHECKING:
    from edge_derain.formats.onnx_traced import TracedNetwork

FRAME_SIZE = 150, 203  # not square and not a multiple of any stride, so that padding is tested
# A tie that is rounded differently propagates through later layers, until two correct runtimes
# differ by as much as two independent roundings: the square root of 2 times the rounding noise.
NOISE_TOLERANCE_FACTOR = 1.5
BYTE_ROUNDING_TOLERANCE = 0.5  # the final rounding to bytes
_VERSION_HINT = "Try the runtime version pinned in constraints.txt."


@dataclass(frozen=True)
class ReferenceOutput:
    """The simulation's outputs for one rainy frame, and the RMS tolerance of each."""

    inputs: Tensors
    outputs: tuple[np.ndarray, np.ndarray]
    tolerances: list[float]

    @classmethod
    def from_source(cls, source: Graph | TracedNetwork, checkpoint: Checkpoint) -> ReferenceOutput:
        inputs = capture_network_inputs(checkpoint, _make_rainy_pair())
        outputs, unrounded_outputs = (
            make_reference_predictor(source, checkpoint, rounded=rounded)(inputs)
            for rounded in (True, False)
        )
        tolerances = [
            NOISE_TOLERANCE_FACTOR * noise + BYTE_ROUNDING_TOLERANCE
            for noise in map(_compute_rms_difference, outputs, unrounded_outputs, strict=True)
        ]
        return cls(inputs, outputs, tolerances)

    def verify_artifact(self, bundle: Bundle, model: Model, artifact: Artifact) -> dict[str, Any]:
        """Run the artifact, and return the manifest's record of the check."""
        derain = open_workstation_derainer(bundle, model, artifact)
        result = derain.image_model.run(self.inputs)
        record: dict[str, Any] = {
            "runtime": derain.backend.describe(),
            "stand_in": derain.backend.name != artifact.backends[0],
        }
        subject = f"{artifact.files[0]} on {record['runtime']} differs from the simulation"
        return record | self.compare_outputs((result.image, result.codes), self.outputs, subject)

    def compare_outputs(
        self, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], subject: str
    ) -> dict[str, float]:
        """Return the RMS differences of an image and its codes, or raise if one is too large."""
        differences = {}
        for name, first, second, tolerance in zip(
            ("image", "codes"), actual, expected, self.tolerances, strict=True
        ):
            rms = _compute_rms_difference(first, second)
            if rms > tolerance:
                raise CheckFailedError(
                    f"{subject} by {rms:.2f} in its {name} (RMS, limit {tolerance:.2f}), "
                    f"so no bundle was written. {_VERSION_HINT}"
                )
            differences[f"{name}_rms"] = round(rms, 3)
        return differences


def verify_standalone(bundle: Bundle, model: Model) -> None:
    """Run `check`'s comparison of the standalone model with each artifact of `model`."""
    for artifact in model.artifacts:
        with open_workstation_derainer(bundle, model, artifact) as derain:
            (verdict,) = check_standalone(derain.image_model)
        if verdict.status == FAIL:
            raise CheckFailedError(
                f"{get_standalone_file_name(model.kind)} differs from {artifact.files[0]}, "
                f"so no bundle was written. {verdict.reason} {_VERSION_HINT}"
            )


def verify_npu_model(
    bundle: Bundle, model: Model, checkpoint: Checkpoint, artifact: Artifact, file_name: str
) -> None:
    """Compare the static model `file_name`, in ONNX Runtime, with the INT8 `artifact`."""
    from edge_derain.formats.onnx_npu import derain_with_npu_model  # imports ONNX

    reference = ReferenceOutput.from_source(build_graph(artifact.precision, checkpoint), checkpoint)
    with open_workstation_derainer(bundle, model, artifact) as derain:
        session = OnnxSession.from_onnxruntime(bundle.read(file_name), derain.backend.threads)
        shape = session.input_shapes[FRAME][2:]
        inputs = {name: tile_to_shape(tensor, shape) for name, tensor in reference.inputs.items()}
        expected = derain.image_model.run(inputs)
    actual = derain_with_npu_model(session.run, inputs, artifact.residual_zero)
    subject = f"{file_name} differs from {artifact.files[0]}"
    reference.compare_outputs(actual, (expected.image, expected.codes), subject)


def _make_rainy_pair() -> NamedPair:
    """Make a smooth random image with rain dense enough that most pixels have a residual."""
    rng = np.random.default_rng(0)
    coarse_noise = rng.integers(30, 200, (10, 13, 3), np.uint8)
    scene = cv2.resize(coarse_noise, FRAME_SIZE[::-1], interpolation=cv2.INTER_CUBIC).astype(
        np.uint8
    )
    (rainy,), (clean,) = render_rainy_clip(
        scene[None], RainPreset((DISTANT, MIDDLE), edited=True), rng
    )
    return NamedPair("blotches", rainy, clean)


def _compute_rms_difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second) / first.size**0.5
