"""The description that each model file carries, so that it is usable without its bundle."""

from collections.abc import Mapping

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.inference.bundle import FRAME, RESIDUAL, UNCERTAINTY, VIDEO, Model
from edge_derain.runtime.inference.standalone import IMAGE_OUTPUT, NEXT_STATE, SIGMA, STATE
from edge_derain.runtime.inference.temporal.changes import CHANGES
from edge_derain.runtime.version import VERSION

UINT8_ENCODING = "Each tensor is uint8, 1 x H x W x C."
INT8_ENCODING = "Each tensor is int8, 1 x H x W x C, and holds each byte minus 128."
FLOAT_ENCODING = "Each tensor is float32, 1 x C x H x W, and holds (byte - 128) / 128."

_NETWORK_TENSORS = {
    FRAME: "RGB.",
    CHANGES: (
        "With Y the full-range BT.601 luma of the frame, channels 0 to 2 are "
        "clip(Y - N + 128, 0, 255), where N is the luma of the previous result, of the previous "
        "frame and of the next frame. A channel is 0 if its N is missing. "
        "Channel 3 is the minimum of channels 0 and 2."
    ),
    RESIDUAL: "The derained frame is clip(frame + residual - residual_zero, 0, 255).",
    UNCERTAINTY: (
        "The scale code and the shape code. Sigma is element 256 * (shape code // 32) + scale code "
        "of the array `sigma` in the bundle's tables-FORMAT.npz."
    ),
}
_STANDALONE_TENSORS = {
    FRAME: "uint8, 1 x H x W x 3, RGB.",
    IMAGE_OUTPUT: "uint8, 1 x H x W x 3, RGB: the derained frame.",
    SIGMA: "float32, 1 x H x W: the expected RMS error of each pixel of `image`, in 8-bit levels.",
}
_STATE_TENSORS = {
    STATE: (
        "uint8, opaque: all zeros in the first call and after a cut, then the last call's "
        "`next_state`. It has no motion compensation, so the camera must be fixed."
    ),
    NEXT_STATE: "uint8, opaque: the `state` of the next call.",
    IMAGE_OUTPUT: (
        "uint8, 1 x H x W x 3, RGB: the derained frame of the previous call. Discard the outputs "
        "of the first call, and pass the last frame twice."
    ),
    SIGMA: f"{_STANDALONE_TENSORS[SIGMA]} Like `image`, it is delayed by one call.",
}


def describe_network(
    model: Model, checkpoint: Checkpoint, residual_zero: int, encoding: str
) -> dict[str, str]:
    """Return the metadata of a file that has the network's own tensors."""
    tensors = {name: _NETWORK_TENSORS[name] for name in (*model.inputs, *model.outputs)}
    return _describe_file(model, checkpoint, tensors) | {
        "encoding": encoding,
        "residual_zero": str(residual_zero),
        "size_multiple": str(model.size_multiple),
    }


def describe_standalone(model: Model, checkpoint: Checkpoint) -> dict[str, str]:
    tensors = _STANDALONE_TENSORS | (_STATE_TENSORS if model.kind == VIDEO else {})
    return _describe_file(model, checkpoint, tensors)


def _describe_file(
    model: Model, checkpoint: Checkpoint, tensors: Mapping[str, str]
) -> dict[str, str]:
    return {
        "name": model.name,
        "architecture": model.architecture,
        "kind": model.kind,
        "edge_derain_version": VERSION,
        "checkpoint_sha256": compute_sha256(checkpoint.to_bytes()),
        "data_terms": "\n\n".join(checkpoint.get_data_terms()),
        **{f"tensor.{name}": meaning for name, meaning in tensors.items()},
    }
