"""The advice after a failed `check --footage`."""

import pytest

from edge_derain.runtime.checks.footage_errors import FootageSummary
from edge_derain.runtime.checks.result import _choose_footage_advice
from edge_derain.runtime.checks.statements import FINE_TUNING_ADVICE
from edge_derain.runtime.checks.verdicts import FAIL, PASS, Finding, Verdict


@pytest.mark.parametrize(
    ("failed_names", "expected"),
    [
        (["ence"], "`calibrate --footage`"),
        (["ence", "confident_errors"], "`calibrate --footage`"),
        (["confident_errors"], "`--limit confident_errors=:`"),
        (["ence", "rank_correlation"], FINE_TUNING_ADVICE),
    ],
)
def test_advice_names_calibrate_only_if_it_can_correct_the_failure(failed_names, expected):
    findings = [Finding(name, None, None, FAIL) for name in failed_names]
    findings += [] if "ence" in failed_names else [Finding("ence", None, None, PASS)]
    footage = FootageSummary("rain.mp4", 640, 360, 300, 160, 0, 0.0, 0.01, site_calibration=False)
    assert expected in _choose_footage_advice([Verdict("calibration", FAIL, "", findings)], footage)
