import numpy as np
import pytest
import safetensors.numpy
import torch

from edge_derain.checkpoints import checkpoint as checkpoint_format
from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.shipped import find_model, list_shipped_models
from edge_derain.runtime.errors import DerainError


@pytest.mark.parametrize("name", list_shipped_models())
def test_shipped_checkpoint_round_trips(name, tmp_path):
    checkpoint = Checkpoint.load(find_model(name))
    checkpoint.save(tmp_path / name)
    assert Checkpoint.load(tmp_path / name).to_bytes() == checkpoint.to_bytes()
    stored, saved = map(safetensors.numpy.load_file, (find_model(name), tmp_path / name))
    del stored["sha256"], saved["sha256"]  # the digest covers the format version
    np.testing.assert_equal(saved, stored)
    assert checkpoint.quantized and checkpoint.calibration
    assert all(weight.dtype == np.float16 for weight in checkpoint.weights.values())


@pytest.mark.parametrize("name", list_shipped_models())
def test_data_terms_are_non_commercial_only_for_rain100l_models(name):
    terms = " ".join(Checkpoint.load(find_model(name)).get_data_terms())
    assert "CC BY-SA" in terms
    assert ("non-commercial" in terms) == name.endswith("-rain100l")


def test_shipped_weights_are_within_size_limits():
    sizes = {name: path.stat().st_size for name, path in list_shipped_models().items()}
    assert sizes.pop("balanced-drops") <= 3e6 and sizes.pop("video") <= 1e6
    assert 0 < sum(sizes.values()) <= 20e6


def test_models_command_lists_every_shipped_model(cli):
    listing = cli("models").out
    assert all(f"\n{name}" in f"\n{listing}" for name in list_shipped_models())
    assert "umffnet-t (in the default bundle): 1.51M parameters" in listing


def flip_bit(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position:][1:]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "a flipped weight": lambda content: flip_bit(content, len(content) // 2),
    "a flipped scale": lambda content: flip_bit(content, content.index(b"0.0078125") + 4),
    "another program's": lambda content: safetensors.numpy.save({"weight": np.zeros(3)}),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_checkpoint_corruption_gives_one_line_error(cli, tmp_path, corruption):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(CORRUPTIONS[corruption](find_model("realtime").read_bytes()))
    outcome = cli("export", "--target", "arm", "--model", path, "--out", tmp_path / "bundle")
    assert outcome.status == 2
    cause = "of another program" if corruption == "another program's" else "is corrupt"
    assert len(outcome.err.splitlines()) == 1 and cause in outcome.err
    assert not (tmp_path / "bundle").exists()


def test_checkpoint_load_rejects_pickle_without_executing_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Payload(), tmp_path / "model.pt")
    with pytest.raises(DerainError, match="not an edge-derain checkpoint"):
        Checkpoint.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_checkpoint_load_of_newer_format_suggests_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_format, "FORMAT_VERSION", checkpoint_format.FORMAT_VERSION + 1)
        Checkpoint("realtime", {}, ()).save(tmp_path / "new.safetensors")
    with pytest.raises(DerainError, match="Upgrade"):
        Checkpoint.load(tmp_path / "new.safetensors")
