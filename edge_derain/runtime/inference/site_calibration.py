"""The file that `calibrate` writes: uncertainty tables for one model, fitted at one site."""

from __future__ import annotations

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import write_atomically
from edge_derain.runtime.inference.bundle import CHECKPOINT, Artifact, Bundle, Model
from edge_derain.runtime.inference.tables import TABLE_ROW_COUNT, Tables

FORMAT_VERSION = 1
_TABLE_SHAPES = {
    "alpha": (TABLE_ROW_COUNT,),
    "beta": (TABLE_ROW_COUNT,),
    "sigma": (TABLE_ROW_COUNT,),
    "tail": (TABLE_ROW_COUNT, 256),
}
_MAX_UNPACKED_BYTES = 64 << 20  # the tables take 2 MB, and a day of footage 1.4 MB of fingerprints
_READ_ERRORS = EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class SiteCalibration:
    """Tables that replace a bundle's own. docs/formats.md describes the file."""

    model: str
    checkpoint_sha256: str
    precision: str
    tables: Tables
    fitted_windows: frozenset[int]
    """The fingerprints of the footage windows that the tables were fitted on."""

    @classmethod
    def load(cls, path: str | Path) -> SiteCalibration:
        """Read a file that `calibrate` wrote, or raise `DerainError`."""
        if not Path(path).is_file():
            raise DerainError(f"{path} is not a file. `calibrate --footage` makes a calibration.")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                    raise ValueError(f"the unpacked size exceeds {_MAX_UNPACKED_BYTES} bytes")
            with np.load(path) as arrays:
                return cls._from_arrays(path, arrays)
        except _READ_ERRORS as error:
            raise DerainError(
                f"{path} is corrupt, or is not a file that `calibrate` wrote. "
                "Copy it again, or calibrate again."
            ) from error

    @classmethod
    def _from_arrays(cls, path: str | Path, arrays: Any) -> SiteCalibration:
        if (version := int(arrays["format_version"])) > FORMAT_VERSION:
            raise DerainError(
                f"{path} has calibration format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade edge-derain, or calibrate again."
            )
        columns = {name: arrays[name].astype(np.float32) for name in _TABLE_SHAPES}
        for name, column in columns.items():
            if column.shape != _TABLE_SHAPES[name] or not np.all(np.isfinite(column)):
                raise ValueError(f"{name} must be finite, with shape {_TABLE_SHAPES[name]}")
        return cls(
            str(arrays["model"]),
            str(arrays["checkpoint_sha256"]),
            str(arrays["precision"]),
            Tables(**columns),
            frozenset(arrays["fitted_windows"].tolist()),
        )

    def save(self, path: Path) -> None:
        """Write the file atomically."""
        arrays: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "checkpoint_sha256": self.checkpoint_sha256,
            "precision": self.precision,
            "fitted_windows": np.array(sorted(self.fitted_windows), np.uint64),
            **vars(self.tables),
        }
        content = io.BytesIO()
        np.savez_compressed(content, **arrays)
        write_atomically(path, content.getvalue())

    def matches_model(self, bundle: Bundle, model: Model, artifact: Artifact) -> bool:
        """Return whether the tables were fitted for `model` in the precision of `artifact`."""
        identity = get_checkpoint_sha256(bundle, model), artifact.precision
        return (self.checkpoint_sha256, self.precision) == identity

    def make_mismatch_error(self, bundle: Bundle) -> DerainError:
        """Return the error to raise when the tables match none of the selected models."""
        return DerainError(
            f"The calibration was made for {self.model} in {self.precision.upper()} (checkpoint "
            f"{self.checkpoint_sha256[:12]}), which is not what would run from {bundle.directory}. "
            "Choose that model and precision, or run `calibrate` again with this bundle."
        )


def get_checkpoint_sha256(bundle: Bundle, model: Model) -> str:
    """Return the hash of the checkpoint that `model` was exported from."""
    return bundle.hashes.get(model.get_file_path(CHECKPOINT), "")
