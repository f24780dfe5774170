"""What a writer needs besides the network."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from edge_derain.runtime.checks.frame_sizes import Size


@dataclass(frozen=True)
class WriteOptions:
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Stored in the file, in its format's own key-value section."""
    size: Size | None = None
    """The width and height of a static or default shape, as multiples of the size multiple."""


DEFAULT_OPTIONS = WriteOptions()
