"""Scoring of a network on the validation split of its sources, within a time limit."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from statistics import fmean

import numpy as np
from torch import nn

from edge_derain.data.sources import Clip, DataSource, sample_clip_window
from edge_derain.models.architectures import Architecture
from edge_derain.models.inference import make_predictor, open_stream
from edge_derain.runtime.checks.image_metrics import compute_psnr_y
from edge_derain.runtime.inference.tables import Tables
from edge_derain.uncertainty.tabulation import build_nominal_tables

MAX_IMAGE_SIDE = 512


@dataclass(frozen=True)
class Score:
    psnr_y: float | None
    """The mean over clips, or None if there were none."""
    clip_count: int
    seconds: float


@dataclass(frozen=True)
class Validation:
    architecture: Architecture
    sources: Sequence[DataSource]

    def score(
        self, network: nn.Module, max_clip_count: int | None = None, timeout: float = math.inf
    ) -> Score:
        """Score the first `max_clip_count` clips, stopping early after `timeout` seconds."""
        was_training, start_time, scores = network.training, time.monotonic(), []
        predict = make_predictor(network.eval(), self.architecture)
        for clip in islice(self._iter_clips(), max_clip_count):
            stream = open_stream(predict, self.architecture.kind, self._tables)
            results = stream.run_clip(rainy for rainy, _ in clip)
            pairs = zip(results, clip, strict=True)
            scores.append(
                fmean(compute_psnr_y(result.image, clean) for result, (_, clean) in pairs)
            )
            if time.monotonic() - start_time > timeout:
                break
        network.train(was_training)
        return Score(fmean(scores) if scores else None, len(scores), time.monotonic() - start_time)

    @cached_property
    def _tables(self) -> Tables:
        return build_nominal_tables()

    def _iter_clips(self) -> Iterator[Clip]:
        """Yield clips from the sources in round-robin order, so that a few clips cover them all."""
        rounds = zip_longest(
            *(source.iter_validation_clips(self.architecture.kind) for source in self.sources)
        )
        rng = np.random.default_rng(0)  # the same windows for every score
        for clip in filter(None, chain.from_iterable(rounds)):
            yield sample_clip_window(clip, MAX_IMAGE_SIDE, rng)
