"""The base of the sources that are read from disk: a video file or numbered frames."""

from __future__ import annotations

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.media.source import Source


class FiniteSource(Source):
    def require_complete(self) -> None:
        """Raise an error if the part that has been read is corrupt."""
        if description := self.describe_corruption():
            raise DerainError(f"{description} Copy the file again.")
