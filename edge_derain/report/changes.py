"""The differences between an artifact and its counterpart in a baseline bundle, as data."""

from dataclasses import dataclass

from edge_derain.report.glossary import CHANGE_FORMATS


@dataclass(frozen=True)
class MetricChange:
    name: str
    baseline: float | None
    new: float | None

    @property
    def difference(self) -> float | None:
        return None if self.baseline is None or self.new is None else self.new - self.baseline

    def format_columns(self) -> tuple[str, str, str, str]:
        """Return the metric's label, both values and their difference as strings."""
        label, format_spec = CHANGE_FORMATS[self.name]
        baseline, new, difference = (
            "n/a" if value is None else f"{value:{sign}z{format_spec.lstrip('+')}}"
            for value, sign in ((self.baseline, ""), (self.new, ""), (self.difference, "+"))
        )
        return label, baseline, new, difference


@dataclass(frozen=True)
class BaselineComparison:
    """Identifies the baseline's artifact, and lists each metric of both."""

    model: str
    artifact: str
    checkpoint_sha256: str
    changes: list[MetricChange]
