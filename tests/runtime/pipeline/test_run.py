"""`run` on images and directories: output paths and argument validation."""

import os
import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import run_ffmpeg
from helpers.runner import (
    UNPRIVILEGED_PREFIX,
    FakeDerainer,
    make_numbered_frames,
    make_offset_derainer,
    start_runner,
    wait_for_process,
)
from lib.video_files import write_video
from PIL import Image

from edge_derain import Derainer, DerainError
from edge_derain.runtime.pipeline.job_runner import JobRunner
from edge_derain.runtime.pipeline.options import VideoOptions
from edge_derain.runtime.pipeline.output_options import OutputOptions
from edge_derain.runtime.pipeline.planner import RunPlan


@pytest.fixture
def run_command(cli, export_bundle, tmp_path, monkeypatch):
    bundle = export_bundle()
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("run", *arguments, "--bundle", bundle, "--threads", 1)


@pytest.fixture
def create_images(tmp_path, rainy_pairs):
    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rainy_pairs[0][0]).save(tmp_path / name)

    return make


def read_tree(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@pytest.mark.parametrize("size", [(1, 1), (4, 1), (1, 4), (2, 3), (95, 127)])
def test_run_output_equals_python_api_result(run_command, export_bundle, rainy_pairs, size):
    frame = rainy_pairs[0][0][: size[0], : size[1]]
    Image.fromarray(frame).save("in.png")
    outcome = run_command("in.png", "--out", "out.png", "--uncertainty")
    assert outcome.out.split() == ["out.png", "out.png.sigma.npy", "out.png.sigma.png"]
    expected = Derainer(export_bundle(), threads=1)(frame)
    assert np.array_equal(Image.open("out.png"), expected.image)
    assert np.array_equal(np.load("out.png.sigma.npy"), expected.sigma)


def test_run_reports_unchanged_dry_image_unless_always_on(run_command, rainy_pairs):
    Image.fromarray(clean := rainy_pairs[0][1]).save("in.png")
    assert "--always-on" in run_command("in.png", "--out", "out.png").err
    assert np.array_equal(np.array(Image.open("out.png")), clean)
    assert "No rain" not in run_command("in.png", "--out", "out.png", "--always-on").err


def test_max_sigma_option_equals_python_argument(run_command, export_bundle, rainy_pairs):
    Image.fromarray(frame := rainy_pairs[0][0]).save("in.png")
    run_command("in.png", "--out", "out.png", "--always-on", "--max-sigma", 3)
    limited, unlimited = (
        Derainer(export_bundle(), threads=1, max_sigma=max_sigma)(frame, always_on=True).image
        for max_sigma in (3, None)
    )
    assert np.array_equal(np.array(Image.open("out.png")), limited)
    assert not np.array_equal(limited, unlimited)


def test_run_preserves_directory_tree_and_continues_after_corrupt_files(run_command, create_images):
    valid_names = {"a.jpg", "a.png", "deep/er/B.JPG", "雨 é/ü%d:.TIF", "z.webp"}
    create_images(*(f"in/{name}" for name in valid_names), "in/.hidden/c.png")
    for name in ("._a.png", "Thumbs.db", "broken.png"):
        Path("in", name).write_text("not an image")
    Path("in/empty.jpg").touch()
    outcome = run_command("in", "--out", "out")
    assert set(read_tree("out")) == valid_names
    assert set(outcome.out.splitlines()) == {f"out/{name}" for name in valid_names}
    assert outcome.status == 2 and "2 of 7 files failed" in outcome.err
    assert "broken.png is corrupt" in outcome.err and "empty.jpg is corrupt" in outcome.err


def test_run_detects_videos_in_directory_by_content(run_command, create_images):
    create_images("in/a.png", "in/b.png")
    Path("in/b.png").rename("in/b.jfif")
    for name in "c.mkv", "d.avi":
        write_video(f"in/{name}", make_numbered_frames(3))
    Path("in/d.avi").rename("in/d.bin")
    Path("in/notes.txt").write_text("FFmpeg would show this as a video.\n" * 99)
    run_ffmpeg("-f lavfi -i sine=d=0.1 -i in/a.png -map 0 -map 1 -c:v copy in/song.mp3")
    assert run_command("in", "--out", "out").status == 0
    assert set(read_tree("out")) == {"a.png", "b.png", "c.mkv", "d.mp4"}


def test_run_on_images_does_not_import_pyav(export_bundle, create_images):
    create_images("in/a.png")
    program = (
        "import sys; sys.modules['av'] = None\n"
        "from edge_derain.runtime.commands.device import main; sys.exit(main())"
    )
    arguments = "run", "in", "--out", "out", "--bundle", export_bundle()
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert set(read_tree("out")) == {"a.png"}


def test_run_follows_symlinks_and_reports_unsupported_formats(run_command, create_images):
    create_images("in/a.png", "elsewhere/b.png")
    Path("in/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../in")
    Path("in/phone.HEIC").touch()
    outcome = run_command("in", "--out", "out")
    assert set(read_tree("out")) == {"a.png", "linked/b.png"} and "phone.HEIC" in outcome.err


def test_run_keeps_input_names_with_format_option(run_command, create_images):
    create_images("north/a.jpg", "south/a.jpg", "a.bmp")
    assert run_command("north", "south", "a.bmp", "--out", "out", "--format", "png").status == 0
    assert set(read_tree("out")) == {"north/a.png", "south/a.png", "a.png"}
    assert Image.open("out/north/a.png").format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in/a.png --out in/a.png", "would overwrite"),
        ("in --out in", "would overwrite"),
        ("in --out link", "would overwrite"),
        ("in/a.png --out hard.png", "would overwrite"),
        ("in --out out --format png", "would overwrite"),
        ("in/a.png other/a.png --out out", "would overwrite"),
        ("other --out out --uncertainty", "would overwrite"),
        ("in/a.png --out other/a.png", "add --overwrite"),
        ("in --out other", "add --overwrite"),
        ("in/a.png --out in/a.png --overwrite", "would overwrite"),
        ("in --out out.png", "must be a directory"),
        ("in --out -", "must be a directory"),
        ("in/a.png --out out.gif", "must end in"),
        ("in/a.png --out out.jpg --format png", "conflicts"),
        ("in/a.png --out out.png --size 8x8", "keep their size"),
        ("in/a.png --out out.png --seconds 1", "live sources"),
        ("in/a.png --out rtsp://127.0.0.1/a.png", "is an image"),
        ("- --size 8x8 --out rtmp://127.0.0.1/a", "not a valid rtsp"),
        ("- --size 8x8 --out - --segment 5", "must name a file"),
        ("- --size 8x8 --out - --codec hevc", "does not apply"),
        ("- --size 8x8 --out - --lossless", "does not apply"),
        ("- --size 8x8 --out - --format png", "does not apply"),
        ("in/a.png --out out.png --codec nonsense", "--codec does not apply"),
        ("in/a.png --out out.png --segment 5", "--segment does not apply"),
        ("in/a.png --out out.png --fps 5", "--fps does not apply"),
        ("in/a.png --out out.png --scale 8x8", "--scale does not apply"),
        ("- --size 8x8 --out a.mkv --lossless --bitrate 1M", "conflicts"),
        ("in --out out --quality 0", "--quality does not apply"),
        ("in --out out.mp4", "numbered frames"),
        ("- --size 8x8 --out a.mkv --lossless --quality 9", "conflicts"),
        ("in/a.png --out out.png --metrics 9", "live sources"),
        ("in/a.png - --out out", "only input"),
        ("- --out out.mp4", "Add --size"),
        ("- --size 8x8 --out out.mp4 --lossless", "must end in one of .mkv"),
        ("- --size 8x8 --out - --uncertainty", "needs --side-by-side"),
        ("env:EDGE_DERAIN_UNSET --out out.mp4", "Set the environment variable"),
        ("missing.png --out out", "does not exist"),
        ("empty --out out", "no images"),
    ],
)
def test_run_rejects_invalid_arguments_before_writing(
    run_command, create_images, arguments, message
):
    create_images("in/a.png", "in/a.jpg", "other/a.png", "other/a.png.sigma.png")
    Path("link").symlink_to("in")
    Path("empty").mkdir()
    os.link("in/a.png", "hard.png")
    before = read_tree(".")
    outcome = run_command(*arguments.split())
    assert outcome.status == 2 and message in outcome.err
    assert read_tree(".") == before


def test_run_overwrites_only_unmodified_results(run_command, create_images):
    create_images("in/a.png")
    assert [run_command("in", "--out", "in/out", "--uncertainty").status for _ in range(2)] == [
        0,
        0,
    ]
    assert set(read_tree("in/out")) == {"a.png", "a.png.sigma.npy", "a.png.sigma.png"}
    Path("in/out/a.png").write_text("retouched")
    assert run_command("in", "--out", "in/out").status == 2
    assert Path("in/out/a.png").read_text() == "retouched"
    assert run_command("in", "--out", "in/out", "--overwrite").status == 0
    assert Image.open("in/out/a.png").size == Image.open("in/a.png").size


@pytest.mark.parametrize(
    ("name", "suffix"), [("jpg", "jpeg"), ("JPEG", "JPG"), ("tif", "tiff"), ("tiff", "tif")]
)
def test_format_option_accepts_equivalent_suffix(run_identity_model, create_images, name, suffix):
    create_images("a.png")
    output_path = run_identity_model("a.png", f"b.{suffix}", f"--format {name}")
    assert Image.open(output_path).format[0] == name[0].upper()


def test_run_continues_after_permission_errors(export_bundle, create_images, tmp_path):
    create_images("in/a/1.png", "in/b/1.png", "in/c/1.png", "in/z.png")
    for name in "a/2.mkv", "b/2.mkv", "unreadable.mkv", "y.mkv":
        run_ffmpeg(f"-i in/z.png in/{name}")
    Path("in/unreadable.mkv").chmod(0)
    Path("out").mkdir()
    Path("out/a").mkdir(0o555)
    Path("out/b").mkdir(0)
    Path("out/c").write_text("not a directory")
    command = [sys.executable, export_bundle() / "run.pyz", "run", "in", "--out", "out"]
    outcome = subprocess.run([*UNPRIVILEGED_PREFIX, *command], capture_output=True, text=True)
    assert outcome.returncode == 2 and "6 of 8 files failed" in outcome.stderr
    assert outcome.stdout.split() == ["out/y.mkv", "out/z.png"]


def test_unexpected_exception_exits_with_status_3(run_with_derainer, create_images):
    def raise_error(_):
        raise ValueError("cannot open rtsp://admin:" + "secret".upper() + "@camera/1")

    create_images("a.png")
    outcome = run_with_derainer(FakeDerainer(raise_error), "a.png --out b.png")
    assert outcome.status == 3 and "Please report it" in outcome.err
    assert "ValueError: cannot open" in outcome.err and "SECRET" not in outcome.err


def test_run_treats_trailing_slash_as_directory(run_command, create_images):
    create_images("a.png")
    assert run_command("a.png", "--out", "cam.north/").out.split() == ["cam.north/a.png"]


def test_run_plan_detects_output_collision_at_write_time(create_images, tmp_path):
    create_images("in/A.png", "in/a.png")
    plan = RunPlan(
        [str(tmp_path / "in")], str(tmp_path / "out"), None, OutputOptions(), VideoOptions()
    )
    plan.jobs[0].destination.parent.mkdir()
    plan.jobs[1].destination.symlink_to(plan.jobs[0].destination)  # simulates FAT
    first, second = JobRunner(plan, make_offset_derainer(0)).run_jobs()
    assert first.result() == [plan.jobs[0].destination]
    with pytest.raises(DerainError, match="would overwrite"):
        second.result()


def test_run_handles_non_utf8_file_name(export_bundle, create_images, tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    create_images(f"in/{name}")
    strict = {**os.environ, "PYTHONIOENCODING": "utf-8:strict"}
    outcome = wait_for_process(
        start_runner(export_bundle(), "in", "--out", "out", cwd=tmp_path, env=strict)
    )
    assert outcome.out == b"out/caf\xe9.png\n" and set(read_tree(tmp_path / "out")) == {name}


def test_run_rejects_images_above_pixel_limit(export_bundle, create_images, tmp_path):
    create_images("in/a.png", "in/a.jpg")
    png, jpeg = (bytearray((tmp_path / name).read_bytes()) for name in ("in/a.png", "in/a.jpg"))
    png[16:24] = struct.pack(">II", 12_000, 11_000)  # below Pillow's own limit
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 65_000, 65_000)
    (tmp_path / "in/a.png").write_bytes(png)
    (tmp_path / "in/a.jpg").write_bytes(jpeg)
    command = [sys.executable, export_bundle() / "run.pyz", "run", "in", "--out", "out"]
    limited_command = ["prlimit", "--data=1000000000", *command]
    outcome = subprocess.run(limited_command, cwd=tmp_path, capture_output=True, text=True)
    assert outcome.returncode == 2 and outcome.stderr.count("limit of 120 megapixels") == 2


def test_run_keeps_existing_file_after_failed_write(export_bundle, create_images, tmp_path):
    create_images("in.png")
    (tmp_path / "out.png").write_text("earlier")
    before = read_tree(tmp_path)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    arguments = "in.png", "--out", "out.png", "--overwrite"
    outcome = wait_for_process(
        start_runner(export_bundle(), *arguments, cwd=tmp_path, preexec_fn=limit_file_size)
    )
    assert outcome.status == 2 and "error: out.png: File too large" in outcome.err
    assert read_tree(tmp_path) == before
