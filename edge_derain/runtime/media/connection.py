"""The options for connecting to a camera or a server."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.urls import is_camera, may_use_tls


@dataclass(frozen=True)
class ConnectionOptions:
    ca_file: Path | None = None
    """A PEM file of trusted certificates, which replaces the system's."""
    insecure: bool = False
    """Whether to skip the verification of certificates."""
    retry: bool = False
    """Whether to retry a failed first connection, even after a rejected login."""

    def validate_for_locations(self, locations: Sequence[str]) -> None:
        """Reject options that would be ignored for the inputs and outputs `locations`."""
        if (self.ca_file or self.insecure) and not any(map(may_use_tls, locations)):
            raise DerainError("--ca-file and --insecure are for rtsps:// and https:// URLs.")
        if self.retry and not any(map(is_camera, locations)):
            raise DerainError("--retry is for cameras and servers.")


DEFAULT_CONNECTION = ConnectionOptions()
