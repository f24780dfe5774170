import cv2
import numpy as np
import pytest
import skimage.data

from edge_derain.runtime.checks.dataset.clips import group_clips, group_pairs_for_model
from edge_derain.runtime.checks.dataset.discovery import find_pairs

SCENE = skimage.data.coffee()


def write_and_group_frames(directory, frames):
    for name, frame in frames.items():
        for side in "rain", "clean":
            (directory / side / name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{directory / side / name}.png", frame)
    clips = group_clips(find_pairs(directory)[::-1])
    return [
        " ".join(str(pair.rainy.relative_to(directory / "rain"))[:-4] for pair in clip)
        for clip in clips
    ]


@pytest.mark.parametrize(
    "clips",
    [
        ["8 9 10 11"],
        ["008 009", "011 012"],
        ["a/1 a/2", "b/3 b/4"],
        ["cam2-1 cam2-2", "cam10-3 cam10-4"],
        ["1_left 2_left", "1_right 2_right"],
        ["first", "second"],
    ],
)
def test_group_clips_finds_consecutive_frames_by_filename(tmp_path, clips):
    names = " ".join(clips).split()
    pan = {name: SCENE[:160, 3 * step :][:, :240] for step, name in enumerate(names)}
    assert write_and_group_frames(tmp_path, pan) == clips


def test_group_clips_splits_on_size_or_scene_change(tmp_path):
    frames = [SCENE[:64, :64]] * 2 + [SCENE[:64, :66]] * 2 + [np.full((64, 66, 3), 200, np.uint8)]
    named = {str(index): frame for index, frame in enumerate(frames)}
    assert write_and_group_frames(tmp_path, named) == ["0 1", "2 3", "4"]
    assert [*map(len, group_pairs_for_model("image", find_pairs(tmp_path)))] == [1] * 5
