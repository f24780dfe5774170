"""The preservation verdict of each artifact of a model."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.evaluation.predictors import make_float_stream_factory
from edge_derain.formats.artifacts import open_workstation_derainer
from edge_derain.runtime.checks.limits import Limits
from edge_derain.runtime.checks.preservation.artifact import measure_artifact_preservation
from edge_derain.runtime.checks.preservation.metrics import WorstCase, measure_preservation
from edge_derain.runtime.checks.preservation.verdict import check_preservation, get_worst_case
from edge_derain.runtime.checks.verdicts import FAIL, Verdict
from edge_derain.runtime.inference.bundle import Bundle, Model


class PreservationResult(NamedTuple):
    verdict: Verdict
    worst_case: WorstCase


def check_artifact_preservation(
    bundle: Bundle, model: Model, checkpoint: Checkpoint, limits: Limits
) -> dict[str, PreservationResult]:
    """Run each artifact on the built-in scenes, and return the results by format.

    If an artifact fails, the float network runs too, and the reason says which step to repeat.
    """

    @cache
    def describe_cause() -> str:
        in_float = measure_preservation(make_float_stream_factory(checkpoint), model.kind)
        if check_preservation(in_float, limits).status == FAIL:
            return "The float model fails too, so training is the cause: repeat `train`."
        return "The float model passes, so the conversion is the cause: repeat `quantize`."

    results = {}
    for artifact in model.artifacts:
        with open_workstation_derainer(bundle, model, artifact) as derain:
            preservation = measure_artifact_preservation(derain)
        verdict = check_preservation(preservation, limits)
        if verdict.status == FAIL:
            verdict = replace(verdict, reason=f"{verdict.reason} {describe_cause()}")
        results[artifact.format] = PreservationResult(
            verdict, get_worst_case(preservation, verdict)
        )
    return results
