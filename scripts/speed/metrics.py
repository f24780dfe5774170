"""Measuring each candidate's quality and latency."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
from lib.bundles import RUNTIMES

from edge_derain.runtime import system_info
from edge_derain.runtime.benchmark.frames import CAMERAS
from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.image_metrics import compute_psnr_y
from edge_derain.runtime.checks.metrics import compute_calibration_metrics
from edge_derain.runtime.inference.bundle import VIDEO
from edge_derain.runtime.inference.derainer import Derainer
from edge_derain.runtime.inference.loaded_model import FunctionModel
from edge_derain.runtime.inference.temporal.stream import Stream
from speed.candidates import Candidate
from speed.macs import build_convolution_benchmark
from speed.timing import FRAMES_PER_CALL, make_stream_job, run_end_to_end, time_interleaved


def score_candidate(
    candidate: Candidate, images: Sequence[tuple[np.ndarray, np.ndarray]]
) -> dict[str, float]:
    derain, counts, psnrs = (
        candidate.open_pipeline(system_info.count_usable_cores()),
        ErrorHistogram(),
        [],
    )
    for rainy, clean in sorted(images, key=lambda pair: pair[0].shape):  # each size compiles once
        result = derain(rainy, always_on=True)
        psnrs.append(compute_psnr_y(result.image, clean))
        counts.add(rainy, clean, result.image, result.codes)
    area = compute_calibration_metrics(counts, candidate.tables).get_point_estimates()[
        "miscalibration_area"
    ]
    return {"psnr": float(np.mean(psnrs)), "miscalibration": area}


def time_candidates(
    candidates: Sequence[Candidate],
    rainy: np.ndarray,
    clean: np.ndarray,
    threads: int,
    seconds: float,
) -> dict[str, Any]:
    """Time each candidate and the peak INT8 convolution rate, all interleaved.

    Image models get `rainy`. The video model gets `clean` under rain that changes with each frame.
    """

    def make_job(candidate: Candidate) -> Callable[[], object]:
        derain = candidate.open_pipeline(threads)
        if candidate.camera is None:
            return partial(run_end_to_end, derain, rainy)
        model = (
            derain.video_model if isinstance(derain, Derainer) else FunctionModel(derain.run, VIDEO)
        )
        return make_stream_job(Stream(model, always_on=True), clean, CAMERAS[candidate.camera])

    cv2.setNumThreads(threads)
    stacks = {name: build_convolution_benchmark(name, threads) for _, name in RUNTIMES.values()}
    jobs = {str(candidate): make_job(candidate) for candidate in candidates}
    times = time_interleaved({**jobs, **{name: job for name, (job, _) in stacks.items()}}, seconds)
    frames = {
        str(candidate): FRAMES_PER_CALL if candidate.camera else 1 for candidate in candidates
    }
    return {
        "times": {
            name: times[name].to_per_frame(count)._asdict() for name, count in frames.items()
        },
        "macs_per_second": max(macs / times[name].seconds for name, (_, macs) in stacks.items()),
    }
