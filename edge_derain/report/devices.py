"""Reading the `check --json` and `bench --json` output files of devices."""

from dataclasses import dataclass
from pathlib import Path

import pydantic

from edge_derain.runtime.benchmark import latency
from edge_derain.runtime.checks.result import CheckResult
from edge_derain.runtime.checks.verdicts import FAIL, METRIC_FORMATS, NOT_JUDGED, PASS
from edge_derain.runtime.errors import DerainError
from edge_derain.settings import read_text


@dataclass(frozen=True)
class DeviceFile:
    """A parsed device file. Exactly one of `check` and `bench` is set."""

    name: str
    check: CheckResult | None
    bench: latency.BenchReport | None

    @property
    def checkpoints(self) -> set[str]:
        """The SHA-256 of each checkpoint that was checked."""
        if not self.check:
            return set()
        return {model.checkpoint_sha256 for model in self.check.models}

    @property
    def failed(self) -> bool:
        return bool(
            (self.check and not self.check.passed) or (self.bench and not self.bench.passed)
        )


def read_device_file(path: Path) -> DeviceFile:
    invalid_file_error = DerainError(
        f"{path} is not the output of `check --json` or `bench --json` of this release. "
        "Redirect one of them to a file on the device, and pass that file as `device`."
    )
    try:
        result = pydantic.TypeAdapter(CheckResult | latency.BenchReport).validate_json(
            read_text(path, "replace")
        )
    except pydantic.ValidationError as error:
        raise invalid_file_error from error
    if isinstance(result, latency.BenchReport):
        return DeviceFile(path.name, None, result)
    statuses = {verdict.status for verdict in result.verdicts}
    metric_names = {finding.name for verdict in result.verdicts for finding in verdict.findings}
    if (
        not (statuses and result.models)
        or statuses - {PASS, FAIL, NOT_JUDGED}
        or metric_names - set(METRIC_FORMATS)
    ):
        raise invalid_file_error
    return DeviceFile(path.name, result, None)
