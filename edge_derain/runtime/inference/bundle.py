"""Reading a bundle: its manifest, and the files whose hashes the manifest lists."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Sequence

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256
from edge_derain.runtime.version import VERSION

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
RUNNER = "run.pyz"
LIMITS = "limits.json"
# Per-model files. `Model.get_file_path` gives their paths.
CHECKPOINT = "checkpoint.safetensors"
PROBE = "probe/probe.json"
PROBE_IMAGES = "probe/images.zip"

IMAGE, VIDEO = "image", "video"
FRAME, RESIDUAL, UNCERTAINTY = "frame", "residual", "uncertainty"
# The value for UMFFNet, used for a manifest without `activations`.
DEFAULT_PEAK_ACTIVATIONS = 144

_PATH_PREFIXES = {IMAGE: "", VIDEO: "video/"}
_IMAGE_INPUTS, _OUTPUTS = {FRAME: 3}, {RESIDUAL: 3, UNCERTAINTY: 2}
_RECOPY_HINT = "Copy the whole bundle again, or export it anew."


@dataclass(frozen=True)
class Artifact:
    """A model in one runtime's file format. See docs/formats.md for its inputs and outputs."""

    format: str
    precision: str
    files: list[str]
    """Paths within the bundle: the model first, then any file that it needs beside it."""
    backends: list[str]
    """The compatible backends, with the target backend first."""
    residual_zero: int
    """The byte of the residual output that leaves a pixel unchanged."""
    tables: str
    """The path of the tables that decode this artifact's uncertainty codes."""
    verified: dict[str, Any]
    """The verification at export: the runtime, whether it was a fallback, and the RMS errors."""
    activations: float = DEFAULT_PEAK_ACTIVATIONS
    """The peak number of live activation values per pixel. It determines the tile size."""


@dataclass(frozen=True)
class Model:
    """One network of a bundle, and the artifacts that it was exported to."""

    name: str
    architecture: str
    size_multiple: int
    tile_margin: int
    provenance: list[dict[str, Any]]
    fixed_side: int | None = None
    """Set for a network that takes square tiles of this one size."""
    kind: str = IMAGE
    inputs: dict[str, int] = field(default_factory=_IMAGE_INPUTS.copy)
    """The number of channels of each uint8 tensor, by name. `outputs` has the same form."""
    outputs: dict[str, int] = field(default_factory=_OUTPUTS.copy)
    artifacts: list[Artifact] = field(default_factory=list)

    def get_file_path(self, name: str) -> str:
        """Return the path within a bundle of this model's own file `name`."""
        return _PATH_PREFIXES[self.kind] + name


@dataclass(frozen=True)
class Bundle:
    """An exported directory with an image model, a video model, or one of each."""

    directory: Path
    target: str
    backends: list[str]
    """In order of preference."""
    models: list[Model]
    hashes: dict[str, str]
    """The SHA-256 of every file but the manifest, by path within the bundle."""

    @classmethod
    def open(cls, directory: str | Path) -> Bundle:
        """Read the manifest of a bundle that this or any earlier release wrote."""
        path = Path(directory) / MANIFEST
        if not path.is_file():
            raise DerainError(
                f"{directory} is not a bundle: it has no {MANIFEST}. "
                "`edge-derain export` makes one."
            )
        try:
            return _parse_bundle(path.parent, json.loads(path.read_bytes()))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DerainError(f"{path} is corrupt ({error!r}). {_RECOPY_HINT}") from error

    def to_manifest(self) -> bytes:
        """Return the content of manifest.json."""
        manifest = {
            "format_version": FORMAT_VERSION,
            "edge_derain": VERSION,
            "target": self.target,
            "backends": self.backends,
            "models": [*map(asdict, self.models)],
            "hashes": self.hashes,
        }
        return f"{json.dumps(manifest, indent=2)}\n".encode()

    def find_models(self, name: str | None) -> list[Model]:
        """Return the model with this name, or else of this kind. None returns all models."""
        if name is None:
            return self.models
        matches = [model for model in self.models if model.name == name]
        matches = matches or [model for model in self.models if model.kind == name]
        if not matches:
            names = " and ".join(model.name for model in self.models)
            raise DerainError(
                f"{self.directory} holds {names}, not {name}. "
                "Set `model` to a model in the bundle, or export another bundle."
            )
        return matches

    def verify(self) -> None:
        """Raise for the first file that is missing or has changed since export."""
        for name in self.hashes:
            self.read(name)

    def read(self, name: str) -> bytes:
        """Return a file's content. Raises `DerainError` if it is missing or its hash differs."""
        path = self.directory / name
        if name not in self.hashes or not path.is_file():
            raise DerainError(f"{path} is missing. {_RECOPY_HINT}")
        content = path.read_bytes()
        if compute_sha256(content) != self.hashes[name]:
            raise DerainError(f"{path} has changed since export. {_RECOPY_HINT}")
        return content


def choose_model(models: Sequence[Model], kind: str) -> Model:
    """Return the model for inputs of this `kind`. A single model serves both kinds."""
    return next((model for model in models if model.kind == kind), models[0])


def _parse_bundle(directory: Path, manifest: dict[str, Any]) -> Bundle:
    (version,) = _read_fields(manifest, format_version=int).values()
    if version > FORMAT_VERSION:
        raise DerainError(
            f"{directory} has bundle format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Use the bundle's own {RUNNER}, or upgrade edge-derain."
        )
    if version == 1:
        manifest = _upgrade_format_1(manifest)
    fields = _read_fields(manifest, target=str, backends=list, models=list, hashes=dict)
    bundle = Bundle(directory, **{**fields, "models": [*map(_parse_model, fields["models"])]})
    kinds = [model.kind for model in bundle.models]
    if not kinds or len(kinds) != len(_PATH_PREFIXES.keys() & kinds):
        raise ValueError("there must be an image model, a video model, or one of each")
    artifacts = [artifact for model in bundle.models for artifact in model.artifacts]
    for name in (*bundle.hashes, *(name for a in artifacts for name in (*a.files, a.tables))):
        parts = PurePosixPath(name).parts
        if not parts or parts[0].startswith("/") or ".." in parts or set(name) & set("\\:\0"):
            raise ValueError(f"{name} is outside the bundle")
        if name not in bundle.hashes:
            raise ValueError(f"{name} has no hash")
    return bundle


def _upgrade_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1: one image model, top-level `artifacts`, and implicit tensors."""
    implied = {"kind": IMAGE, "inputs": {**_IMAGE_INPUTS}, "outputs": {**_OUTPUTS}}
    model = {**manifest["model"], **implied, "artifacts": manifest["artifacts"]}
    return {**manifest, "models": [model]}


def _parse_model(section: dict[str, Any]) -> Model:
    model = Model(
        **_read_fields(section, name=str, architecture=str, kind=str, provenance=list),
        **_read_fields(section, size_multiple=int, tile_margin=int, inputs=dict, outputs=dict),
        fixed_side=section.get("fixed_side"),
        artifacts=[*map(_parse_artifact, _read_fields(section, artifacts=list)["artifacts"])],
    )
    _validate_sizes(model)
    if not (
        _IMAGE_INPUTS.items() <= model.inputs.items() and _OUTPUTS.items() <= model.outputs.items()
    ):
        raise ValueError(f"{model.name} lacks an input or an output")
    return model


def _validate_sizes(model: Model) -> None:
    sizes = [("size_multiple", model.size_multiple, 1), ("tile_margin", model.tile_margin, 0)]
    if model.fixed_side is not None:
        sizes.append(("fixed_side", model.fixed_side, 1))
    for tensors in model.inputs, model.outputs:
        sizes += [(f"the channel count of {name!r}", count, 1) for name, count in tensors.items()]
    for name, value, minimum in sizes:
        if not isinstance(value, int) or value < minimum:
            raise ValueError(
                f"model {model.name!r}: {name} must be an integer >= {minimum}, got {value!r}"
            )


def _parse_artifact(section: dict[str, Any]) -> Artifact:
    artifact = Artifact(
        **_read_fields(section, format=str, precision=str, files=list, backends=list),
        **_read_fields(section, residual_zero=int, tables=str, verified=dict),
        activations=section.get("activations", DEFAULT_PEAK_ACTIVATIONS),
    )
    if not 0 < artifact.activations < math.inf:
        raise ValueError(
            f"artifact {artifact.format!r}: activations must be finite and > 0, "
            f"got {artifact.activations!r}"
        )
    if not artifact.files or not 0 <= artifact.residual_zero <= 255:
        raise ValueError(
            f"artifact {artifact.format!r}: files must not be empty, and residual_zero must be "
            "in 0..255"
        )
    return artifact


def _read_fields(section: dict[str, Any], **types: type) -> dict[str, Any]:
    """Return these keys of `section`. Others are ignored: a later release may have added them."""
    for key, expected in types.items():
        if not isinstance(section[key], expected):
            raise TypeError(f"{key} should be of type {expected.__name__}")
    return {key: section[key] for key in types}
