"""`run` on containers with restarting timestamps, no audio timestamps, or geometry tags."""

import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import (
    MediaInfo,
    decode_frames,
    find_loud_timestamps,
    read_ffmpeg_output,
    run_ffmpeg,
)
from helpers.runner import (
    make_numbered_frames,
    make_offset_derainer,
    start_runner,
    wait_until,
)

from edge_derain.runtime.media.mp4_boxes import find_boxes

VIDEO_TRACK = "moov", "trak"
SAMPLE_ENTRY = (*VIDEO_TRACK, "mdia", "minf", "stbl", "stsd", "*")


def build_inputs(seconds=3, sample_rate=48000):
    """Return ffmpeg's arguments for 10 frames per second, and a beep from 0.4 to 0.5 seconds."""
    beep = f"aevalsrc='sin(2000*t)*between(t,0.4,0.5)':d={seconds}:s={sample_rate}"
    return f'-f lavfi -i testsrc2=s=64x48:r=10:d={seconds} -f lavfi -i "{beep}"'


def append_box(path, parent_path, box):
    """Append `box` to the first box at `parent_path`, in an MP4 whose index is at its end."""
    content = bytearray(path.read_bytes())
    with path.open("rb") as file:
        for depth in range(1, len(parent_path) + 1):
            start, end = next(find_boxes(file, parent_path[:depth], 0, len(content)))
            struct.pack_into(">I", content, start - 8, end - start + 8 + len(box))
    path.write_bytes(content[:end] + box + content[end:])


def pack_box(box_type, content):
    return struct.pack(">I4s", 8 + len(content), box_type) + content


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "seconds"),
    [
        ("-c:a aac part.mkv", 3),
        ("-c:a pcm_alaw -bf 0 part.mkv", 0.8),
        ("-deadline realtime -live 1 part.webm", 2),
        ("-c:v libx264 -bf 0 -c:a aac part.flv", 2),
        ("-c:v libx264 -c:a aac part.ts", 0.8),
        ("-c:a pcm_alaw part.avi", 2),
    ],
)
def test_run_keeps_every_part_of_concatenated_file(run_identity_model, ffmpeg_arguments, seconds):
    part = run_ffmpeg(f"{build_inputs(seconds)} {ffmpeg_arguments}")
    Path(f"in{part.suffix}").write_bytes(part.read_bytes() * 3)
    output_path = run_identity_model(f"in{part.suffix}", "out.mp4")
    timestamps, loud = MediaInfo(output_path).timestamps, find_loud_timestamps(output_path)
    assert len(timestamps) == round(30 * seconds)
    assert np.diff(timestamps) == pytest.approx(0.1, abs=0.07)
    beep_starts = loud[np.diff(loud, prepend=-1) > 0.3]
    assert beep_starts == pytest.approx(timestamps[4 :: round(10 * seconds)], abs=0.04)


def test_run_rejects_concatenated_mp4_files(run_with_derainer):
    Path("in.mp4").write_bytes(run_ffmpeg(f"{build_inputs(1)} part.mp4").read_bytes() * 2)
    outcome = run_with_derainer(make_offset_derainer(0), "in.mp4 --out out.mp4")
    assert outcome.status == 2 and "consists of 2 MP4 files" in outcome.err


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "suffix"),
    [
        ("-c:a pcm_alaw in.avi", "avi"),
        ("-c:a pcm_mulaw in.mkv", "avi"),
        ("-c:a aac in.mp4", "avi"),
        ("-c:a pcm_mulaw in.avi", "mkv"),
        ("-c:a pcm_mulaw in.avi", "mp4"),
        ("-c:a pcm_mulaw in.avi", "mov"),
    ],
)
def test_run_keeps_8_khz_audio_and_video_on_time(run_identity_model, ffmpeg_arguments, suffix):
    source = run_ffmpeg(f"{build_inputs(2, 8000)} -c:v libx264 -bf 0 {ffmpeg_arguments}")
    output_path = run_identity_model(source, f"out.{suffix}")
    info = MediaInfo(output_path)
    assert info.timestamps == pytest.approx(np.arange(20) / 10, abs=0.002)
    priming_start = min(float(stream["start_time"]) for stream in info.streams)
    assert find_loud_timestamps(output_path)[0] + priming_start == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize(
    ("codec", "styled_text"),
    [
        ("srt", '{\\an8}<I>a</I> <font color="red">b</font>'),
        ("webvtt", "<v Ann><c.loud>a</c> <00:00:00.700><b>b</b>"),
        ("ass", "{\\i1}a{\\i0} b"),
    ],
)
def test_run_removes_only_subtitle_styling(run_identity_model, codec, styled_text):
    text = "<inaudible> plate <AB123> speed<limit and gap>2 m, a<b and c>d {sic}"
    cue = f"00:00:00.500 --> 00:00:00.900\n{styled_text} {text}\n"
    files = {
        "srt": f"1\n{cue}",
        "webvtt": f"WEBVTT\n\n{cue}",
        "ass": f"[Script Info]\n[Events]\nDialogue: 0,0:00:00.50,0:00:00.90,,,0,0,0,,{cue[30:]}",
    }
    Path("subtitles").write_text(files[codec])
    run_ffmpeg(f"{build_inputs(1)} -f {codec} -i subtitles -c:s copy in.mkv")
    packets = read_ffmpeg_output(run_identity_model("in.mkv", "out.mp4"), "-map s -c copy -f data")
    assert packets.strip(b"\0")[1:].decode() == f"a b {text}"


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
@pytest.mark.parametrize("options", [(), ("--segment", 60)])
def test_killed_conversion_leaves_playable_file(export_bundle, suffix, options):
    def count_frames():
        with suppress(IndexError, subprocess.CalledProcessError):  # no playable file yet
            return len(MediaInfo(sorted(Path().glob("out*"))[0]).frames)
        return 0

    arguments = "-", "--size", "64x48", "--fps", 5, "--out", f"out.{suffix}", *options
    with start_runner(export_bundle(), *arguments) as runner:
        try:
            runner.stdin.write(make_numbered_frames(50).tobytes())
            runner.stdin.flush()
            wait_until(lambda: count_frames() >= 25)
        finally:
            runner.kill()
    assert count_frames() >= 25 and not Path(f"out.{suffix}").exists()


@pytest.mark.parametrize("suffix", ["mp4", "mov"])
def test_finished_mp4_has_one_index_at_its_start(run_identity_model, suffix):
    source = run_ffmpeg(f"{build_inputs()} in.mp4")
    content = Path(run_identity_model(source, f"out.{suffix}", "--codec hevc")).read_bytes()
    assert content.index(b"moov") < content.index(b"mdat") and b"moof" not in content
    video = MediaInfo(f"out.{suffix}").video
    assert (video["nb_frames"], video["codec_tag_string"]) == ("30", "hvc1")


@pytest.mark.parametrize("seed", range(2))
def test_mp4_keeps_irregular_timestamps_across_fragments(run_identity_model, seed):
    rng = np.random.default_rng(seed)
    cue_times = np.sort(rng.choice(590, 24, replace=False)).reshape(-1, 2) / 10
    cues = "".join(
        f"{index}\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\ntext\n\n".replace(".", ",")
        for index, (start, end) in enumerate(cue_times, 1)
    )
    Path("in.srt").write_text(cues)
    subtitle_input = "-i in.srt" if seed else ""
    source = run_ffmpeg(
        f"-f lavfi -i color=s=16x16:r=10:d=60 -f lavfi -i sine=d=60:r=8000 {subtitle_input} "
        f"-vf \"select='lt(mod(n*n+{seed}*n,17),3)'\" -vsync vfr -bf 0 -c:a flac in.mkv"
    )
    output_path = run_identity_model(source, "out.mp4")
    assert MediaInfo(output_path).timestamps == pytest.approx(MediaInfo(source).timestamps)
    if seed:
        assert read_ffmpeg_output(output_path, "-f srt").decode() == cues


def test_mp4_keeps_start_and_duration_of_delayed_video(run_identity_model):
    source = run_ffmpeg(f"-itsoffset 0.5 {build_inputs(1)} -vsync 0 -c:a flac in.mkv")
    video = MediaInfo(run_identity_model(source, "out.mp4")).video
    assert (float(video["start_time"]), float(video["duration"])) == pytest.approx((0.5, 1))


def test_run_applies_clean_aperture_crop(run_identity_model):
    source = run_ffmpeg(f"{build_inputs(0.1)} -qp 0 in.mp4")
    expected = decode_frames(source)[:, 4:36, 16:56]
    append_box(
        source, SAMPLE_ENTRY, pack_box(b"clap", struct.pack(">8i", 40, 1, 32, 1, 8, 2, -4, 1))
    )
    assert np.array_equal(
        decode_frames(run_identity_model(source, "out.mp4", "--quality 0")), expected
    )


@pytest.mark.parametrize("location", ["left", "center", "topleft"])
def test_run_preserves_chroma_location(run_identity_model, location):
    source = run_ffmpeg(f"{build_inputs(0.1)} -chroma_sample_location {location} in.mp4")
    assert MediaInfo(run_identity_model(source, "out.mp4")).video["chroma_location"] == location


def test_run_warns_about_projection_tags(run_with_derainer):
    source = run_ffmpeg(f"{build_inputs(0.1)} in.mp4")
    assert "tag" not in run_with_derainer(make_offset_derainer(0), "in.mp4 --out out.mp4").err
    projection = pack_box(b"prhd", bytes(16)) + pack_box(b"equi", bytes(20))
    spherical = pack_box(b"svhd", bytes(5)) + pack_box(b"proj", projection)
    boxes = pack_box(b"st3d", b"\0\0\0\0\1") + pack_box(b"sv3d", spherical)
    append_box(source, SAMPLE_ENTRY, boxes)
    outcome = run_with_derainer(make_offset_derainer(0), "in.mp4 --out out.mp4")
    assert outcome.status == 0 and "360-degree" in outcome.err and "stereoscopic" in outcome.err
