"""`run` on video files and raw frames: order, corruption, failed writes and signals."""

import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, decode_frames, run_ffmpeg
from helpers.runner import (
    TIMEOUT_SECONDS,
    FakeDerainer,
    make_numbered_frames,
    make_offset_derainer,
    read_frames,
    start_runner,
    wait_for_process,
)
from lib.video_files import write_video

from edge_derain import Derainer, DerainError
from edge_derain.runtime.media import raw
from edge_derain.runtime.media.containers import Encoding
from edge_derain.runtime.media.video_reader import read_video
from edge_derain.runtime.pipeline.job_runner import JobRunner
from edge_derain.runtime.pipeline.options import VideoOptions
from edge_derain.runtime.pipeline.output_options import OutputOptions, render_heat_map
from edge_derain.runtime.pipeline.planner import RunPlan

FRAMES = make_numbered_frames(30)
NOISE = np.random.default_rng(0).integers(256, size=FRAMES.shape, dtype=np.uint8)
RAW = "-", "--size", "64x48"
LOSSLESS = Encoding("ffv1")


def run_video_pipeline(source, output_path, derain=None, output_options=None, **options):
    output_path = output_path if output_path == "-" else Path(output_path)
    plan = RunPlan(
        [str(source)],
        str(output_path),
        None,
        output_options or OutputOptions(),
        VideoOptions(**options),
    )
    (future,) = JobRunner(plan, derain or make_offset_derainer(0)).run_jobs()
    future.result()
    return output_path


def list_file_names():
    return sorted(path.name for path in Path().iterdir())


def test_run_derains_every_frame_in_order(cli, export_bundle, rainy_pairs):
    frames = [rainy for rainy, _ in rainy_pairs]
    source = write_video(Path("12:30 雨 %d.MKV").absolute(), frames).name
    outcome = cli(
        "run", source, "--out", "out", "--lossless", "--always-on", "--bundle", export_bundle()
    )
    assert outcome.out == f"out/{source}\n" and "Derained 10 frames" in outcome.err
    derain = Derainer(export_bundle())
    assert np.array_equal(
        read_frames(Path("out", source)), [derain(f, always_on=True).image for f in frames]
    )


@pytest.mark.parametrize(
    ("output_path", "fps"),
    [("a.mp4", 29.97), ("a.mkv", 25), ("a.mov", 200 / 3), ("a.avi", 5), ("a.ts", 50)],
)
def test_derain_video_preserves_frame_count_rate_and_colours(output_path, fps):
    with read_video(run_video_pipeline(write_video("in.avi", FRAMES, fps), output_path)) as video:
        assert video.fps == pytest.approx(fps, abs=0.01)
        error = np.array(list(video)) - FRAMES.astype(int)
    assert np.abs(error[:, 24:].mean(axis=(0, 1, 2))).max() < 1  # greys, in each channel
    assert np.abs(error[:, 4:12, 4:12]).mean() < 3
    assert list_file_names() == [output_path, "in.avi"]


def test_derain_video_writes_uncertainty_as_second_video_or_third_panel():
    source, derain = write_video("in.mkv", NOISE[:2]), make_offset_derainer(9)
    heat_maps = [render_heat_map(derain(frame).sigma) for frame in NOISE[:2]]
    run_video_pipeline(source, "a.mkv", derain, OutputOptions(uncertainty=True), encoding=LOSSLESS)
    assert np.array_equal(read_frames(Path("a.mkv.sigma.mkv")), heat_maps)
    panels = read_frames(
        run_video_pipeline(source, "b.mkv", derain, OutputOptions(True, True), encoding=LOSSLESS)
    )
    assert np.array_equal(
        panels, np.concatenate([NOISE[:2], read_frames(Path("a.mkv")), heat_maps], 2)
    )
    assert list_file_names() == ["a.mkv", "a.mkv.sigma.mkv", "b.mkv", "in.mkv"]


def test_derain_video_overlaps_decoding_inference_and_encoding(monkeypatch):
    """The barrier times out unless all three stages process a frame concurrently."""
    all_busy = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    passed_indices = []

    def wait_at_frame(frame_index, frame):
        if np.array_equal(frame, FRAMES[frame_index]):
            all_busy.wait()
            passed_indices.append(frame_index)
        return frame

    monkeypatch.setattr(raw, "read_raw_frames", lambda *_: (wait_at_frame(3, f) for f in FRAMES))
    monkeypatch.setattr(raw, "write_raw_frame", lambda frame: wait_at_frame(0, frame))
    run_video_pipeline("-", "-", FakeDerainer(lambda frame: wait_at_frame(2, frame)), size=(64, 48))
    assert sorted(passed_indices) == [0, 2, 3]


@pytest.mark.parametrize("content", [b"", b"not a video\n" * 99, b"\0\0\0\1moov" + b"\xff" * 99])
def test_derain_video_rejects_non_video_input(content):
    Path("in.mp4").write_bytes(content)
    with pytest.raises(DerainError, match="corrupt or is not a video"):
        run_video_pipeline("in.mp4", "out.mp4")
    assert list_file_names() == ["in.mp4"]


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "count"),
    [
        ("-ss 0.2 -i in.mp4 -c copy a.mp4", 25),
        ("-i in.mp4 -f lavfi -i sine=d=2 -c:v copy a.mkv", 30),
        ("-i in.mp4 -f lavfi -i sine=d=1.2 -c:v copy -c:a aac a.mkv", 30),
        ("-i in.mp4 -ss 0.2 -c copy -copyinkf a.ts", 20),
    ],
)
def test_run_does_not_warn_for_valid_video(run_identity_model, ffmpeg_arguments, count):
    """Trimmed, with longer audio, and a transport stream that starts between key frames."""
    run_ffmpeg("-f lavfi -i testsrc2=s=64x48:d=1.2 -c:v libx264 -g 10 -bf 0 -sc_threshold 0 in.mp4")
    assert (
        len(MediaInfo(run_identity_model(run_ffmpeg(ffmpeg_arguments), "out.mp4")).frames) == count
    )


def test_derain_video_fails_if_no_frame_decodes():
    source = write_video(Path("in.avi"), FRAMES[:2], encoder="mpeg4")
    source.write_bytes(source.read_bytes().replace(b"FMP4", b"MJPG"))
    with pytest.raises(DerainError, match="No frame"):
        run_video_pipeline(source, "out.mp4")
    assert list_file_names() == ["in.avi"]


@pytest.mark.parametrize("corruption", ["zeroed", "cut"])
@pytest.mark.parametrize(
    "ffmpeg_arguments",
    ["libx264 -movflags faststart in.mp4", "libx264 in.mkv", "libx264 in.ts", "mjpeg in.avi"],
)
def test_run_keeps_decodable_frames_of_corrupt_video_and_fails(
    run_with_derainer, ffmpeg_arguments, corruption
):
    source = run_ffmpeg(f"-f lavfi -i testsrc2=s=160x96:d=3 -g 25 -c:v {ffmpeg_arguments}")
    content, middle = source.read_bytes(), source.stat().st_size // 2 + 77
    rest = bytes(4096) + content[middle + 4096 :] if corruption == "zeroed" else b""
    source.write_bytes(content[:middle] + rest)
    outcome = run_with_derainer(make_offset_derainer(0), f"{source} --out out.mp4")
    expected = MediaInfo(source).timestamps
    assert outcome.status == 2 and "corrupt or truncated, near" in outcome.err
    assert f"{len(expected)} frames were read" in outcome.err and "is in out.mp4" in outcome.err
    times = MediaInfo("out.mp4").timestamps
    assert len(times) == len(expected) and times[-1] == pytest.approx(expected[-1], abs=0.05)


def test_run_reports_corrupt_audio(run_with_derainer):
    source = run_ffmpeg("-f lavfi -i color=s=32x32:r=1:d=1 -f lavfi -i anoisesrc=d=3:seed=0 in.mp4")
    content = bytearray(source.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    source.write_bytes(content)
    outcome = run_with_derainer(make_offset_derainer(0), "in.mp4 --out out.mp4")
    assert outcome.status == 2 and "is corrupt" in outcome.err and Path("out.mp4").exists()


def test_run_resizes_frames_to_initial_size(run_identity_model):
    colours = (("red", "64x48"), ("blue", "128x72"))
    parts = [run_ffmpeg(f"-f lavfi -i color={c}:{size}:d=0.2 {c}.h264") for c, size in colours]
    Path("in.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = decode_frames(run_identity_model("in.h264", "out.mp4"))
    assert frames.shape == (10, 48, 64, 3)
    assert frames.mean(axis=(1, 2)).argmax(axis=1).tolist() == [0] * 5 + [2] * 5


def test_concurrent_runs_with_same_output_do_not_interfere():
    Path("out.partial.mkv").write_text("the user's")
    both_writing = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run(level):
        def fill(frame):
            if np.array_equal(frame, FRAMES[20]):
                both_writing.wait()
            return np.full_like(frame, level)

        run_video_pipeline("in.mkv", "out.mkv", FakeDerainer(fill), encoding=LOSSLESS)

    write_video("in.mkv", FRAMES)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (10, 200)))
    result = decode_frames("out.mkv")
    assert len(result) == 30 and np.unique(result).tolist() in ([10], [200])
    assert list_file_names() == ["in.mkv", "out.mkv", "out.partial.mkv"]
    assert Path("out.partial.mkv").read_text() == "the user's"


def test_file_segments_contain_each_frame_once(run_with_derainer):
    write_video("in.mkv", FRAMES, fps=12)
    outcome = run_with_derainer(
        make_offset_derainer(0), "in.mkv --out a.mkv --lossless --segment 1"
    )
    assert outcome.out.split() == ["a-0001.mkv", "a-0002.mkv", "a-0003.mkv"]
    assert np.array_equal(
        np.concatenate([decode_frames(name) for name in outcome.out.split()]), FRAMES
    )
    assert [MediaInfo(name).duration for name in outcome.out.split()] == pytest.approx(
        [1, 1, 0.5], abs=0.002
    )


def test_derain_video_passes_timestamps_to_stream():
    run_video_pipeline(
        write_video("in.mkv", FRAMES[:3], fps=5), "out.mp4", derain := make_offset_derainer(0)
    )
    assert derain.timestamps == pytest.approx([0, 0.2, 0.4])


def test_recorder_leaves_playable_file_when_disk_is_full(monkeypatch):
    free = iter([10**9] * 7 + [10**6] * 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free)))
    with pytest.raises(DerainError, match="is full"):
        run_video_pipeline(write_video("in.mkv", FRAMES), "out.mp4")
    assert len(read_frames(Path("out.partial.mp4"))) == 7


@pytest.mark.parametrize("output_path", ["out.mp4", "out.mkv", "out.avi"])
def test_recorder_reports_write_errors(export_bundle, output_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    runner = start_runner(export_bundle(), *RAW, "--out", output_path, preexec_fn=limit_file_size)
    outcome = wait_for_process(runner, NOISE.tobytes())
    assert outcome.status == 2 and "could not be written completely" in outcome.err
    assert output_path not in list_file_names()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_playable_file_while_input_is_blocked(export_bundle, stop_signal):
    def reset_signal_handler():  # a shell makes its background jobs ignore SIGINT
        signal.signal(stop_signal, signal.SIG_DFL)

    runner = start_runner(
        export_bundle(), *RAW, "--out", "out.mp4", preexec_fn=reset_signal_handler
    )
    runner.stdin.write(FRAMES.tobytes())  # more than the pipe and the threads hold
    runner.stdin.flush()
    runner.send_signal(stop_signal)
    runner.wait(TIMEOUT_SECONDS)
    outcome, count = wait_for_process(runner), len(read_frames(Path("out.partial.mp4")))
    assert outcome.status == 130 and list_file_names() == ["out.partial.mp4"]
    assert count > 10


def test_signal_does_not_wait_for_compilation(export_bundle):
    """The fake compiler blocks signals, as native code does, and never returns."""
    program = (
        "import signal, sys, threading\n"
        "from edge_derain.runtime.commands.device import main\n"
        "from edge_derain.runtime.inference.loaded_model import LoadedModel\n"
        "def compile(*_, **__):\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "    print('compiling', flush=True)\n"
        "    threading.Event().wait()\n"
        "LoadedModel.run = compile\n"
        "sys.exit(main())"
    )
    write_video("in.mkv", FRAMES[:2])
    run_ffmpeg("-i in.mkv -frames:v 1 in.png")
    for name in "in.mkv", "in.png":
        arguments = "run", name, "--out", "out", "--bundle", str(export_bundle())
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        runner = subprocess.Popen([sys.executable, "-c", program, *arguments], **pipes)
        assert runner.stdout.readline() == b"compiling\n"
        runner.terminate()
        assert wait_for_process(runner).status == 130


def test_raw_pipe_derains_frames_and_reports_truncated_frame(export_bundle):
    frames = NOISE[:5, :47, :63]
    runner = start_runner(export_bundle(), "-", "--size", "63x47", "--out", "-", "--always-on")
    outcome, derain = (
        wait_for_process(runner, frames.tobytes() + bytes(100)),
        Derainer(export_bundle(), threads=1),
    )
    assert outcome.out == b"".join(
        derain(frame, always_on=True).image.tobytes() for frame in frames
    )
    assert outcome.status == 2 and "ended 100 bytes into a frame" in outcome.err


def test_raw_pipe_fails_when_reader_exits(export_bundle):
    runner = start_runner(export_bundle(), write_video("in.mkv", FRAMES), "--out", "-")
    runner.stdout.close()
    outcome = wait_for_process(runner)
    assert outcome.status == 2 and "reads the frames has ended" in outcome.err


@pytest.mark.parametrize(("count", "size"), [(1, (1, 1)), (3, (47, 63))])
def test_encoder_pads_odd_sizes_unless_lossless(monkeypatch, count, size):
    frames = NOISE[:count, : size[0], : size[1]]
    monkeypatch.setattr(raw, "read_raw_frames", lambda *_: frames)
    exact = decode_frames(run_video_pipeline("-", "out.mkv", size=size[::-1], encoding=LOSSLESS))
    assert np.array_equal(exact, frames)
    padded = decode_frames(run_video_pipeline("-", "out.mp4", size=size[::-1]))
    assert padded.shape == (count, size[0] + 1, size[1] + 1, 3)


def test_raw_pipe_without_frames_fails(monkeypatch):
    monkeypatch.setattr(raw, "read_raw_frames", lambda *_: [])
    with pytest.raises(DerainError, match="no frames"):
        run_video_pipeline("-", "out.mp4", size=(8, 8))
    assert not list_file_names()
