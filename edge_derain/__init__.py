"""Rain removal for edge devices, with a per-pixel uncertainty. See docs/python.md."""

from __future__ import annotations

from importlib import import_module
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

from edge_derain.runtime.errors import CheckFailedError, DerainError
from edge_derain.runtime.version import VERSION as __version__

if TYPE_CHECKING:
    from edge_derain.api.derainer import Derainer
    from edge_derain.api.drift import drift
    from edge_derain.api.evaluate import evaluate
    from edge_derain.api.export import export
    from edge_derain.api.pairs import pairs
    from edge_derain.api.quantize import quantize
    from edge_derain.api.train import train
    from edge_derain.runtime.checks.api import check
    from edge_derain.runtime.inference.derained import Derained
    from edge_derain.runtime.media.video_api import read_video

__all__ = [
    "CheckFailedError",
    "DerainError",
    "Derained",
    "Derainer",
    "__version__",
    "check",
    "drift",
    "evaluate",
    "export",
    "pairs",
    "quantize",
    "read_video",
    "train",
]

# A bundle's run.pyz contains only the runtime package, which provides these names.
_RUNTIME_MODULES = {
    "Derained": "runtime.inference.derained",
    "Derainer": "runtime.inference.derainer",
    "check": "runtime.checks.api",
    "read_video": "runtime.media.video_api",
}
_WORKSTATION_MODULES = {
    name: f"api.{name.lower()}"
    for name in ("Derainer", "drift", "evaluate", "export", "pairs", "quantize", "train")
}


def __getattr__(name: str) -> Any:
    """Import each public name on first use, so that `import edge_derain` loads no dependency."""
    if name in _WORKSTATION_MODULES and PathFinder.find_spec(f"{__name__}.api", __path__):
        module = _WORKSTATION_MODULES[name]
    elif name in _RUNTIME_MODULES:
        module = _RUNTIME_MODULES[name]
    else:
        hint = " in run.pyz. Install edge-derain to use it" if name in __all__ else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
    globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
