"""`run` on a directory of numbered frames."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, decode_frames
from helpers.runner import make_numbered_frames, make_offset_derainer
from PIL import Image

FRAMES = make_numbered_frames(12)


@pytest.fixture(autouse=True)
def _frame_directory(_empty_working_directory):
    Path("frames").mkdir()
    Path("frames/notes.txt").write_text("not a frame")
    for frame_index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(f"frames/cam 1 ({frame_index}).png")


@pytest.mark.parametrize(("option", "fps"), [("--fps 5", 5), ("", 25)])
def test_numbered_frames_become_one_video(run_identity_model, option, fps):
    run_identity_model("frames", "out.mkv", f"--lossless {option}")
    assert np.array_equal(decode_frames("out.mkv"), FRAMES)
    assert MediaInfo("out.mkv").timestamps == pytest.approx(np.arange(12) / fps, abs=0.001)


def test_video_model_rejects_single_images_but_not_frames(run_with_derainer):
    derainer = make_offset_derainer(0)
    derainer.image_model = SimpleNamespace(model=SimpleNamespace(kind="video", name="video"))
    Image.fromarray(FRAMES[0]).save("a.png")
    for arguments in "a.png --out out.png", "frames --out out":
        outcome = run_with_derainer(derainer, arguments)
        assert outcome.status == 2 and outcome.err.count("is a video model") == 1
        assert "add --fps" in outcome.err and not any(Path().glob("out*"))
    assert run_with_derainer(derainer, "frames --out out --fps 25").status == 0


def test_numbered_frames_are_derained_as_stream_into_directory(run_with_derainer):
    outcome = run_with_derainer(derainer := make_offset_derainer(3), "frames --fps 4 --out out")
    assert derainer.timestamps == [frame_index / 4 for frame_index in range(12)]
    assert np.array_equal(
        [np.array(Image.open(name)) for name in outcome.out.splitlines()], FRAMES + 3
    )


@pytest.mark.parametrize("output", ["out.mp4", "out"])
def test_corrupt_frame_is_reported_and_skipped(run_with_derainer, output):
    Path("frames/cam 1 (4).png").write_text("corrupt")
    outcome = run_with_derainer(make_offset_derainer(0), f"frames --fps 10 --out {output}")
    assert outcome.status == 2 and "(4).png is corrupt" in outcome.err
    if output == "out":
        assert len(list(Path("out").iterdir())) == 11
    else:
        assert len(MediaInfo(output).frames) == 11


@pytest.mark.parametrize("output", ["out.mp4", "out"])
def test_unrelated_images_are_not_one_video(run_with_derainer, output):
    Image.fromarray(FRAMES[0]).save("frames/thumbnail.png")
    outcome = run_with_derainer(make_offset_derainer(0), f"frames --fps 10 --out {output}")
    assert outcome.status == 2 and "numbered frames" in outcome.err and not Path(output).exists()
