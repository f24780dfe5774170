"""Reading limits from TOML on the workstation."""

from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import pydantic

from edge_derain.runtime.checks.limits import Limit, Limits, apply_limit_overrides
from edge_derain.runtime.checks.verdicts import METRIC_FORMATS
from edge_derain.settings import Settings, read_settings

CHECK_DATA_DIRECTORY = resources.files("edge_derain._calibration")

# The output tolerances are not configurable: export measures them for each artifact.
_LIMIT_NAMES = [
    "pictures",
    *(
        name
        for name in METRIC_FORMATS
        if not name.startswith(("reference_image", "reference_codes", "standalone_"))
    ),
]
_FIELDS: dict[str, Any] = dict.fromkeys(_LIMIT_NAMES, (Limit | None, None))
_LimitsFile = pydantic.create_model("Limits", __base__=Settings, **_FIELDS)


def load_default_limits() -> Limits:
    return _get_defined_limits(read_settings(CHECK_DATA_DIRECTORY / "limits.toml", _LimitsFile))


def apply_limit_file(limits: Limits, file: Path | None, overrides: Iterable[str]) -> Limits:
    """Return `limits` updated from the TOML `file`, and then from NAME=MIN:MAX `overrides`."""
    from_file = _get_defined_limits(read_settings(file, _LimitsFile)) if file else {}
    return apply_limit_overrides(limits | from_file, overrides)


def _get_defined_limits(settings: Settings) -> Limits:
    return {name: limit for name, limit in settings if limit is not None}
