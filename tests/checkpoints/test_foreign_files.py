import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model
from edge_derain.runtime.errors import DerainError

WRITERS = {
    "a.pt": lambda path: torch.save({"weight": torch.zeros(1)}, path),
    "a.pth": lambda path: path.write_bytes(pickle.dumps({})),
    "a.onnx": lambda path: onnx.save(onnx.helper.make_model(onnx.GraphProto()), path),
    "a.safetensors": lambda path: safetensors.numpy.save_file({"weight": np.zeros(1)}, path),
    "a.txt": lambda path: path.write_text("notes"),
    "cut.safetensors": lambda path: path.write_bytes(find_model("realtime").read_bytes()[:-9]),
}


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("a.pt", "a PyTorch file"),
        ("a.pth", "a PyTorch file"),
        ("a.onnx", "an ONNX model"),
        ("a.safetensors", "a safetensors file of another program"),
        ("a.txt", "in an unknown format"),
        ("cut.safetensors", "corrupt"),
    ],
)
def test_model_option_names_format_of_file(cli, tmp_path, name, description):
    WRITERS[name](path := tmp_path / name)
    outcome = cli("export", "--target", "x86", "--model", path, "--out", tmp_path / "out")
    assert outcome.status == 2 and f"{name} is {description}" in outcome.err
    assert "edge-derain train" in outcome.err
    assert ("Copy it again" in outcome.err) == (description == "corrupt")


def test_load_accepts_string_path(tmp_path):
    path = find_model("realtime")
    assert Checkpoint.load(str(path)).architecture == Checkpoint.load(path).architecture
    WRITERS["a.txt"](text_path := tmp_path / "a.txt")
    with pytest.raises(DerainError, match="in an unknown format"):
        Checkpoint.load(str(text_path))
