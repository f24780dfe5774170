"""The allowed range of each metric. The defaults are in calibration/limits.toml."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Dict, Iterable

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import LIMITS, Bundle


@dataclass(frozen=True)
class Limit:
    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if not all(map(math.isfinite, bounds)) or bounds != sorted(bounds):
            raise ValueError(
                f"min and max must be finite with min <= max, got {self.min} and {self.max}"
            )

    def overlaps(self, low: float, high: float) -> bool:
        return (self.min is None or high >= self.min) and (self.max is None or low <= self.max)

    def format_range(self, format_spec: str) -> str:
        if self.min is None:
            return "anything" if self.max is None else f"at most {self.max:{format_spec}}"
        low = f"{self.min:{format_spec}}"
        return f"at least {low}" if self.max is None else f"{low} to {self.max:{format_spec}}"


Limits = Dict[str, Limit]

# Bundles from release 0.5.0 have no limits on rain removal.
_ADDED_SINCE_FORMAT_1 = {"psnr_gain": Limit(min=1.0), "rain_removed": Limit(min=0.25)}
_FRACTION_METRICS = frozenset(
    {"coverage_90", "rain_coverage_90", "coverage_shift", "reference_coverage_shift"}
    | {"miscalibration_area", "area_increase", "rank_correlation", "rain_removed"}
    | {"confident_errors"}
    | {"baseline_removal_change", "baseline_area_change", "baseline_contrast_change"}
)


def read_bundle_limits(bundle: Bundle) -> Limits:
    """Read the limits that export stored in the bundle."""
    stored = json.loads(bundle.read(LIMITS))
    return {**_ADDED_SINCE_FORMAT_1, **{name: Limit(**bounds) for name, bounds in stored.items()}}


def limits_to_bytes(limits: Limits) -> bytes:
    """Return the content of a bundle's limits.json."""
    return json.dumps({name: asdict(limit) for name, limit in limits.items()}, indent=2).encode()


def apply_limit_overrides(limits: Limits, overrides: Iterable[str]) -> Limits:
    """Apply and validate overrides of the form NAME=MIN:MAX. An empty bound is unbounded."""
    limits = dict(limits)
    for override in overrides:
        name, _, bounds = override.partition("=")
        if name not in limits:
            raise DerainError(f"There is no limit {name!r}. Choose from {', '.join(limits)}.")
        try:
            low, high = (float(bound) if bound else None for bound in bounds.split(":"))
            limits[name] = Limit(low, high)
        except ValueError as error:
            raise DerainError(
                f"Cannot parse the limit {override!r}. Write NAME=MIN:MAX with MIN at most MAX, "
                "such as coverage_90=0.88:0.92 or ence=:0.2."
            ) from error
    validate_fraction_limits(limits)
    return limits


def validate_fraction_limits(limits: Limits) -> None:
    """Reject a percentage given for a fraction: such a limit would always pass or always fail."""
    for name in limits:
        if name not in _FRACTION_METRICS and not name.endswith("_contrast"):
            continue
        for bound in limits[name].min, limits[name].max:
            if bound is not None and abs(bound) > 1:
                raise DerainError(
                    f"The limit on {name} is {bound:g}, but that metric is a fraction of 1. "
                    f"For {bound:g}%, write {bound / 100:g}."
                )
