"""Which existing files `run` replaces, and which of their attributes it preserves."""

import os
import stat
from pathlib import Path

import pytest
from helpers.ffmpeg import MediaInfo, run_ffmpeg
from helpers.runner import FakeDerainer, make_offset_derainer

PATTERN = "-f lavfi -i testsrc2=s=64x48:r=10:d=3"


@pytest.fixture
def run_command(run_with_derainer):
    return lambda arguments: run_with_derainer(make_offset_derainer(0), arguments)


@pytest.fixture(params=["png", "mp4"])
def suffix(request):
    """The suffix of the input, in.png or in.mp4."""
    run_ffmpeg(f"{PATTERN} -frames:v {1 if request.param == 'png' else 9} in.{request.param}")
    return request.param


def truncate_at_packet(source, name):
    """Copy the first half of `source`, up to a packet boundary, so that no decoder fails."""
    frames = MediaInfo(source).frames
    Path(name).write_bytes(source.read_bytes()[: int(frames[len(frames) // 2]["pkt_pos"])])


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "is_declared"),
    [
        ("-bf 0 -movflags faststart in.mp4", True),
        ("-bf 0 in.mkv", True),
        ("in.avi", True),
        ("in.y4m", False),
        ("-c:v libx264 -bf 0 in.ts", False),
        ("-bf 0 in.h264", False),
    ],
)
def test_truncated_input_keeps_complete_result(run_command, ffmpeg_arguments, is_declared):
    source = run_ffmpeg(f"{PATTERN} {ffmpeg_arguments}")
    assert run_command(f"{source} --out out.mp4").status == 0
    complete_result = Path("out.mp4").read_bytes()
    truncate_at_packet(source, name := f"cut{source.suffix}")

    outcome = run_command(f"{name} --out out.mp4")
    assert outcome.status == 2 and "truncated" in outcome.err and "is kept" in outcome.err
    assert Path("out.mp4").read_bytes() == complete_result
    assert len(MediaInfo("out.partial.mp4").frames) == 15 and "out.partial.mp4" in outcome.err

    outcome = run_command(f"{name} --out out.mp4 --overwrite")
    assert len(MediaInfo("out.mp4").frames) == 15
    assert outcome.status == 2 or not is_declared


def test_shorter_unrelated_input_replaces_result(run_identity_model):
    run_identity_model(run_ffmpeg(f"{PATTERN} long.mp4"), "out.mp4")
    run_identity_model(run_ffmpeg(f"{PATTERN} -t 1 short.mp4"), "out.mp4")
    assert len(MediaInfo("out.mp4").frames) == 10


def test_file_created_during_run_is_kept(run_with_derainer, suffix):
    output_path = Path(f"out.{suffix}")

    def create_output(frame):
        output_path.write_text("foreign")
        return frame

    outcome = run_with_derainer(FakeDerainer(create_output), f"in.{suffix} --out {output_path}")
    assert outcome.status == 2 and "add --overwrite" in outcome.err
    assert output_path.read_text() == "foreign"
    assert suffix == "png" or len(MediaInfo("out.partial.mp4").frames) == 9


def test_read_only_result_needs_overwrite(run_command, suffix):
    arguments, output_path = f"in.{suffix} --out out.{suffix}", Path(f"out.{suffix}")
    run_command(arguments)
    output_path.chmod(0o444)
    inode = output_path.stat().st_ino
    assert "is read-only" in run_command(arguments).err and output_path.stat().st_ino == inode
    assert run_command(f"{arguments} --overwrite").status == 0
    assert output_path.stat().st_ino != inode and stat.S_IMODE(output_path.stat().st_mode) == 0o444


def test_replaced_result_keeps_its_mode(run_command, run_with_derainer, suffix):
    arguments = f"in.{suffix} --out out.{suffix} --uncertainty"
    paths = [Path(name) for name in run_command(arguments).out.split()]
    for path in paths:
        path.chmod(0o600)
    modes = set()

    def record_modes(frame):
        modes.update(stat.S_IMODE(path.stat().st_mode) for path in Path().glob("out*"))
        return frame

    assert run_with_derainer(FakeDerainer(record_modes), arguments).status == 0
    record_modes(None)
    assert len(paths) > 1 and modes == {0o600}  # including the partial files


@pytest.mark.parametrize("create", [os.mkfifo, lambda name: Path(name).symlink_to("missing")])
def test_special_file_is_not_replaced(run_command, suffix, create):
    create(f"out.{suffix}")
    assert "add --overwrite" in run_command(f"in.{suffix} --out out.{suffix}").err
    assert not Path(f"out.{suffix}").is_file()
