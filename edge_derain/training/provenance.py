"""A run's metadata: the provenance in its checkpoint, and the identity in its state file."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch

from edge_derain.runtime.version import VERSION
from edge_derain.training.loop import TrainingJob
from edge_derain.training.state import TrainingProgress


def get_run_identity(job: TrainingJob) -> dict[str, Any]:
    """Return the settings that must match to resume.

    Image counts are excluded, so that a corrupt image can be deleted before resuming.
    """
    settings = _get_settings(job)
    data = [(source["name"], source.get("rain", source["kind"])) for source in settings["data"]]
    return settings | {"data": data}


def _get_settings(job: TrainingJob) -> dict[str, Any]:
    return {
        "data": [source.describe() for source in job.sources],
        "recipe": asdict(job.recipe) | {"schedule": job.recipe.schedule.stored_name},
        "teacher": job.teacher
        and {"architecture": job.teacher.architecture, "provenance": job.teacher.float_provenance},
        "vgg_sha256": job.perceptual and job.perceptual.digest,
        "seed": job.seed,
    }


def make_provenance_record(
    command: str,
    job: TrainingJob,
    progress: TrainingProgress,
    initial_psnr_y: float | None,
    final_psnr_y: float | None,
) -> dict[str, Any]:
    return _get_settings(job) | {
        "command": command,
        "steps": progress.step,
        "minutes": round(progress.seconds / 60, 1),
        "processes": job.process.count,
        "device": job.process.device.type,
        "initial_validation_psnr_y": initial_psnr_y,
        "validation_psnr_y": final_psnr_y,
        "date": datetime.now(UTC).date().isoformat(),
        "edge_derain": VERSION,
        "torch": str(torch.__version__),
    }
