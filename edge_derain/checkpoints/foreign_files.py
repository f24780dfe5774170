"""Identify a file that was passed as a checkpoint but is in another format."""

import zipfile
from pathlib import Path

import safetensors

HEADER_KEY = "edge_derain"
"""The safetensors metadata key that marks an edge-derain checkpoint."""

_PYTORCH = "a PyTorch file"
_PICKLE_PREFIXES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_DESCRIPTIONS_BY_PREFIX = {
    b"\x89HDF": "a Keras or HDF5 file",
    b"<?xml": "an OpenVINO model or another XML file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def describe_foreign_file(path: Path) -> str | None:
    """Name the format of `path` from its content, or return None if it is a corrupt checkpoint."""
    with path.open("rb") as file:
        header = file.read(32)
    if header[8:9] == b"{":  # safetensors: the length of a JSON header, then that header
        try:
            with safetensors.safe_open(path, "numpy") as tensors:
                is_foreign = HEADER_KEY not in (tensors.metadata() or {})
        except safetensors.SafetensorError:
            return None
        return "a safetensors file of another program" if is_foreign else None
    if zipfile.is_zipfile(path):
        return _PYTORCH if path.suffix in (".pt", ".pth", ".ckpt", ".bin") else "a ZIP archive"
    if header.startswith(_PICKLE_PREFIXES):
        return f"{_PYTORCH} or another Python pickle"
    if header[4:8] == b"TFL3":
        return "a TensorFlow Lite model"
    if header[:1] == b"\x08":  # the protobuf tag of `ir_version`
        return "an ONNX model"
    for prefix, description in _DESCRIPTIONS_BY_PREFIX.items():
        if header.startswith(prefix):
            return description
    return None if path.suffix == ".safetensors" else "in an unknown format"
