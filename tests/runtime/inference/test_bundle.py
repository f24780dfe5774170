import json
import shutil

import pytest
from hypothesis import given, strategies

from edge_derain import Derainer, DerainError
from edge_derain.runtime.inference.bundle import FORMAT_VERSION, Bundle

OPTIONAL_KEYS = {"edge_derain", "fixed_side", "activations"}
JSON_VALUES = strategies.sampled_from([None, -1, 0, 1.5, "", "x", [], [None], {}, {"a": 1}])


@pytest.fixture
def bundle_directory(export_bundle, tmp_path):
    return shutil.copytree(export_bundle("arm"), tmp_path / "bundle")


def list_manifest_sections(manifest):
    return [manifest, manifest["models"][0], *manifest["models"][0]["artifacts"]]


def edit_manifest(bundle_directory, change):
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    change(manifest)
    (bundle_directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "a/../../b", "C:\\x", ""])
def test_bundle_rejects_paths_outside_directory(bundle_directory, name):
    edit_manifest(bundle_directory, lambda manifest: manifest["hashes"].update({name: "0"}))
    with pytest.raises(DerainError, match="outside the bundle"):
        Bundle.open(bundle_directory)


def test_bundle_with_newer_format_suggests_upgrade(bundle_directory):
    edit_manifest(
        bundle_directory, lambda manifest: manifest.update(format_version=FORMAT_VERSION + 1)
    )
    with pytest.raises(DerainError, match="upgrade"):
        Bundle.open(bundle_directory)


@pytest.mark.parametrize(
    "change",
    [
        {"fixed_side": "256"},
        {"size_multiple": 0},
        {"kind": "sound"},
        {"inputs": {"changes": 4}},
        {"outputs": {"residual": 3, "uncertainty": "2"}},
        {"files": []},
        {"activations": 0},
        {"activations": "many"},
        {"residual_zero": 999},
    ],
)
def test_bundle_rejects_invalid_manifest_values(bundle_directory, change):
    def apply_change(manifest):
        (model,) = manifest["models"]
        (model if change.keys() < model.keys() else model["artifacts"][0]).update(change)

    edit_manifest(bundle_directory, apply_change)
    with pytest.raises(DerainError, match="is corrupt"):
        Bundle.open(bundle_directory)


def test_bundle_ignores_unknown_manifest_keys(bundle_directory):
    before = Bundle.open(bundle_directory)
    edit_manifest(
        bundle_directory,
        lambda manifest: [section.update(later=1) for section in list_manifest_sections(manifest)],
    )
    assert Bundle.open(bundle_directory) == before


def test_bundle_rejects_two_models_of_one_kind(bundle_directory):
    edit_manifest(bundle_directory, lambda manifest: manifest.update(models=manifest["models"] * 2))
    with pytest.raises(DerainError, match="one of each"):
        Bundle.open(bundle_directory)


def test_derainer_rejects_truncated_model_file(bundle_directory):
    (bundle_directory / "model-int8.tflite").write_bytes(b"TFL3")
    with pytest.raises(DerainError, match="has changed since export"):
        Derainer(bundle_directory)


@given(strategies.data())
def test_bundle_rejects_missing_or_mistyped_manifest_fields(export_bundle, tmp_path_factory, data):
    manifest = json.loads((export_bundle("arm") / "manifest.json").read_text())
    section = data.draw(strategies.sampled_from(list_manifest_sections(manifest)))
    key = data.draw(strategies.sampled_from(sorted({*section} - OPTIONAL_KEYS)))
    original = section.pop(key)
    if data.draw(strategies.booleans()):
        section[key] = data.draw(
            JSON_VALUES.filter(lambda value: type(value) is not type(original))
        )
    directory = tmp_path_factory.mktemp("manifest")
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DerainError, match=r"manifest\.json is corrupt"):
        Bundle.open(directory)
