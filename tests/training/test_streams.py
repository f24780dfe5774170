from itertools import repeat

import cv2
import numpy as np
import pytest
import skimage.data
import torch

from edge_derain.data import clip_motion
from edge_derain.data.clip_motion import estimate_clip_motion, mirror_clip_motion
from edge_derain.models.prediction import Prediction, to_bytes
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import FunctionModel
from edge_derain.runtime.inference.temporal.stream import Stream
from edge_derain.training import streams


@pytest.fixture(autouse=True)
def _disable_random_events(monkeypatch):
    for name in dir(streams):
        if name.endswith("_PROBABILITY"):
            monkeypatch.setattr(streams, name, 0.0)
    monkeypatch.setattr(streams, "GROUP_COUNT", 1)
    monkeypatch.setattr(clip_motion, "DOWNSCALE_FACTORS", {1: 1})


def make_sampler(clip, motions):
    """Return a sampler with one stream, which never gets a new clip."""
    batch = tuple(torch.from_numpy(part[None].copy()) for part in (clip, clip, motions))
    batches = iter([batch, *repeat(tuple(part[:0] for part in batch), 20)])
    return streams.StreamSampler(batches, 1, torch.device("cpu"))


def collect_changes(sampler, step_count, residual_levels=0):
    def run_network(frame, changes):
        return Prediction(torch.full_like(frame, residual_levels / 128), changes[:, :2])

    samples = [sampler.run_step(run_network)[0] for _ in range(step_count)]
    return np.stack([to_bytes(sample.inputs["changes"])[0] for sample in samples]).astype(int) - 128


def test_stream_sampler_feeds_results_back_and_reverses_at_the_ends():
    clip = np.array([100, 110, 130, 125, 160], np.uint8).reshape(-1, 1, 1, 1) * np.ones(
        (8, 8, 3), np.uint8
    )
    sampler = make_sampler(clip, estimate_clip_motion(clip, clip, np.random.default_rng(0)))
    assert collect_changes(sampler, 6, residual_levels=-4)[1:, 0, 0].tolist() == [
        [24, 20, 5, 5],
        [-1, -5, -35, -35],
        [9, 5, 20, 9],
        [-16, -20, 10, -16],
        [24, 20, 5, 5],
    ]


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_stream_sampler_compensates_motion_in_both_directions(monkeypatch, factor):
    monkeypatch.setattr(clip_motion, "DOWNSCALE_FACTORS", {factor: 1})
    photo = cv2.GaussianBlur(skimage.data.coffee(), (0, 0), 1)
    clip = np.stack([photo[100:, 150 + 5 * t :][:160, :160] for t in range(5)])
    motions = estimate_clip_motion(clip, clip, np.random.default_rng(0))
    aligned, unaligned = (
        np.abs(collect_changes(make_sampler(clip, each), 6)).mean(axis=(1, 2, 3))
        for each in (motions, np.zeros_like(motions))
    )
    assert (aligned < 0.4 * unaligned).all()


def test_stream_sampler_marks_neighbour_across_cut_as_missing():
    photo = skimage.data.coffee()[100:164, 200:264] // 2
    clip = np.stack([photo, photo, 255 - photo, 255 - photo])
    motions = estimate_clip_motion(clip, clip, np.random.default_rng(0))
    before_cut, after_cut = collect_changes(make_sampler(clip, motions), 2)[:, 32, 32]
    assert before_cut.tolist() == [0, 0, -128, -128]
    assert after_cut.tolist() == [-128, -128, 0, -128]


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_stream_sampler_aligns_neighbours_as_the_runtime_does(is_mirrored):
    photo = cv2.GaussianBlur(skimage.data.coffee(), (0, 0), 1)
    clip = np.stack([photo[100 + t :, 150 + 3 * t :][:128, :128] for t in range(4)])
    motions = estimate_clip_motion(clip, clip, np.random.default_rng(0))
    if is_mirrored:
        clip, motions = clip[:, :, ::-1], mirror_clip_motion(motions)
    runtime_changes = []

    def record_changes(inputs):
        runtime_changes.append(inputs["changes"].astype(int) - 128)
        return Derained(inputs["frame"].copy(), np.zeros((128, 128, 2), np.uint8), None)

    Stream(FunctionModel(record_changes, "video"), always_on=True).run_clip(clip)
    difference = collect_changes(make_sampler(clip, motions), 2) - runtime_changes[1:3]
    unaligned = collect_changes(make_sampler(clip, np.zeros_like(motions)), 2)
    assert np.abs(difference).mean() < 0.1 * np.abs(unaligned).mean()
