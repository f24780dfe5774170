"""`run` preserves a video's timestamps, audio, subtitles, tags, geometry and colours."""

import html
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from helpers.ffmpeg import (
    MediaInfo,
    decode_frames,
    find_loud_timestamps,
    read_ffmpeg_output,
    run_ffmpeg,
)
from helpers.runner import TIMEOUT_SECONDS, FakeDerainer, make_offset_derainer

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p"
BEEP = "-f lavfi -i \"aevalsrc='sin(2000*t)*between(t,2,2.2)':d=3:s={}\""
SUBTITLES = (
    "1\n00:00:00,500 --> 00:00:01,250\nGrüße\nzwei\n\n2\n00:00:02,000 --> 00:00:02,500\nb\n\n"
)


def build_pattern_input(size="64x48", rate=10, seconds=1):
    return f"-f lavfi -i testsrc2=s={size}:r={rate}:d={seconds}"


def build_bars_input(size):
    return f"-f lavfi -i smptehdbars=s={size}:r=5:d=0.2"


@pytest.fixture(scope="module")
def variable_rate_video(tmp_path_factory):
    """A video with a low frame rate for two seconds, then 25 fps, and a beep at the transition."""
    return run_ffmpeg(
        f"{build_pattern_input(rate=25, seconds=3)} {BEEP.format(48000)} "
        f"-vf \"select='gte(t,2)+not(mod(n,12))'\" -vsync vfr {H264} -c:a aac "
        "-metadata creation_time=2026-05-01T06:30:00Z -metadata title=Yard "
        f"-metadata:s:a language=ita {tmp_path_factory.mktemp('uneven')}/uneven.mp4"
    )


@pytest.mark.parametrize(
    ("read", "written"),
    [("mp4", "mp4"), ("mp4", "mkv"), ("mp4", "mov"), ("mp4", "ts"), ("ts", "mp4"), ("mkv", "mp4")],
)
def test_run_preserves_timestamps_and_audio_sync(
    run_identity_model, variable_rate_video, read, written
):
    source = run_ffmpeg(f"-i {variable_rate_video} -c copy in.{read}")
    output_path = run_identity_model(source, f"out.{written}")
    before, after = MediaInfo(source), MediaInfo(output_path)
    assert (after.video["codec_name"], after.video["pix_fmt"]) == ("h264", "yuv420p")
    assert after.timestamps - after.timestamps[0] == pytest.approx(
        before.timestamps - before.timestamps[0], abs=0.002
    )
    assert after.duration == pytest.approx(before.duration, abs=0.05)
    lead = find_loud_timestamps(source)[0] - before.timestamps[5]
    assert find_loud_timestamps(output_path)[0] - after.timestamps[5] == pytest.approx(
        lead, abs=0.025
    )
    assert after.get_streams("audio")[0]["tags"]["language"] == "ita"


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov"])
def test_run_preserves_tags_and_copies_audio(run_identity_model, variable_rate_video, suffix):
    output_path = run_identity_model(variable_rate_video, f"out.{suffix}")
    tags = MediaInfo(output_path).tags
    assert tags["creation_time"] == "2026-05-01T06:30:00.000000Z" and tags["title"] == "Yard"
    assert read_ffmpeg_output(output_path, "-vn -c copy -f adts") == read_ffmpeg_output(
        variable_rate_video, "-vn -c copy -f adts"
    )


def test_run_preserves_quicktime_tags_unless_stripped(run_identity_model, variable_rate_video):
    key = "com.apple.quicktime.location.iso6709"
    source = run_ffmpeg(
        f"-i {variable_rate_video} -c copy -metadata {key}=+52+013/ "
        "-metadata creation_time=2026-05-01T06:30:00Z -movflags use_metadata_tags a.mov"
    )
    tags = MediaInfo(run_identity_model(source, "kept.mp4")).tags
    assert tags[key] == "+52+013/" and tags["creation_time"].startswith("2026-05-01T06:30")
    stripped = Path(run_identity_model(source, "stripped.mp4", "--strip-metadata"))
    assert (
        b"+52+013" not in stripped.read_bytes() and "creation_time" not in MediaInfo(stripped).tags
    )


def test_run_preserves_non_utf8_tag(run_identity_model, variable_rate_video):
    Path("in.mp4").write_bytes(variable_rate_video.read_bytes().replace(b"Yard", b"Y\xe4rd"))
    assert b"Y\xe4rd" in Path(run_identity_model("in.mp4", "out.mkv")).read_bytes()


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "rate", "suffix"),
    [
        ("-c:a pcm_alaw in.avi", 8000, "mp4"),
        ("-c:a pcm_s16le -ac 6 in.mov", 48000, "ts"),
        ("-c:a wmav2 in.wmv", 44100, "mkv"),
        ("-c:a aac in.mkv", 48000, "avi"),
    ],
)
def test_run_transcodes_audio_unsupported_by_container(
    run_identity_model, ffmpeg_arguments, rate, suffix
):
    source = run_ffmpeg(
        f"{build_pattern_input(seconds=3)} {BEEP.format(rate)} {H264} -bf 0 {ffmpeg_arguments}"
    )
    output_path = run_identity_model(source, f"out.{suffix}")
    before, after = MediaInfo(source), MediaInfo(output_path)
    assert after.get_streams("audio")[0]["codec_name"] == (
        "pcm_s16le" if suffix == "avi" else "aac"
    )
    assert after.get_streams("audio")[0]["channels"] == before.get_streams("audio")[0]["channels"]
    beep = find_loud_timestamps(source)[[0, -1]] - before.timestamps[0]
    assert find_loud_timestamps(output_path)[[0, -1]] - after.timestamps[0] == pytest.approx(
        beep, abs=0.05
    )


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "suffix"),
    [
        ("srt in.mkv", "mkv"),
        ("srt in.mkv", "mp4"),
        ("ass in.mkv", "mov"),
        ("mov_text in.mp4", "mkv"),
        ("mov_text in.mp4", "mp4"),
    ],
)
def test_run_copies_or_converts_subtitles(run_identity_model, ffmpeg_arguments, suffix):
    Path("a.srt").write_text(SUBTITLES, encoding="utf-8")
    source = run_ffmpeg(
        f"{build_pattern_input(seconds=3)} -i a.srt {H264} "
        f"-metadata:s:s language=ita -c:s {ffmpeg_arguments}"
    )
    output_path = run_identity_model(source, f"out.{suffix}")
    assert re.sub(r"<.*?>|\r", "", read_ffmpeg_output(output_path, "-f srt").decode()) == SUBTITLES
    assert MediaInfo(output_path).get_streams("subtitle")[0]["tags"]["language"] == "ita"


def test_run_warns_about_unsupported_subtitles(run_with_derainer):
    Path("a.srt").write_text(SUBTITLES, encoding="utf-8")
    run_ffmpeg(f"{build_pattern_input()} -i a.srt {H264} in.mkv")
    outcome = run_with_derainer(make_offset_derainer(0), "in.mkv --out out.ts")
    assert "subtitles are dropped" in outcome.err


@pytest.mark.skipif(not hasattr(av.container.Container, "chapters"), reason="needs a newer PyAV")
def test_run_preserves_chapters_and_fonts(run_identity_model):
    Path("a.txt").write_text(";FFMETADATA1\n[CHAPTER]\nTIMEBASE=1/10\nSTART=2\nEND=9\ntitle=Rain\n")
    font = "-attach a.txt -metadata:s:t mimetype=font/ttf"
    info = MediaInfo(
        run_identity_model(
            run_ffmpeg(f"{build_pattern_input()} -i a.txt {H264} {font} in.mkv"), "out.mkv"
        )
    )
    assert [(c["start_time"], c["tags"]["title"]) for c in info.chapters] == [("0.200000", "Rain")]
    assert info.get_streams("attachment")[0]["tags"]["filename"] == "a.txt"


@pytest.mark.parametrize(
    ("ffmpeg_arguments", "step"),
    [
        (f"{H264} raw.h264", 0.1),
        ("-c:v libx265 -x265-params log-level=none raw.hevc", 0.1),
        (f"{H264} b-frames.avi", 0.1),
        ("-c:v mpeg4 -bf 2 b-frames.avi", 0.1),
        ("-c:v mjpeg -f mjpeg cam.mjpg", 0.04),
        ("-c:v mjpeg -f mjpeg named-as-image.jpg", 0.04),
        ("-c:v mjpeg -f mpjpeg saved-from-http", 0.04),
        (f"{H264} -f mp4 named-as-image.png", 0.1),
        ("animated.gif", 0.1),
    ],
)
def test_run_detects_video_by_content_and_keeps_rate_without_timestamps(
    run_identity_model, ffmpeg_arguments, step
):
    info = MediaInfo(
        run_identity_model(
            run_ffmpeg(f"{build_pattern_input(seconds=2)} {ffmpeg_arguments}"), "out.mp4"
        )
    )
    assert info.timestamps == pytest.approx(step * np.arange(20), abs=0.001)
    assert info.duration == pytest.approx(20 * step, abs=0.001)


def test_fps_option_retimes_video_and_is_rejected_with_audio(
    run_identity_model, run_with_derainer, variable_rate_video
):
    source = run_ffmpeg(f"{build_pattern_input()} -c:v mjpeg -f mjpeg cam.mjpg")
    assert MediaInfo(run_identity_model(source, "out.mp4", "--fps 5")).duration == 2
    assert (
        "desynchronize"
        in run_with_derainer(
            make_offset_derainer(0), f"{variable_rate_video} --fps 5 --out a.mp4"
        ).err
    )


def test_run_rebases_concatenated_transport_streams(run_identity_model):
    part = run_ffmpeg(
        f"{build_pattern_input(seconds=3)} {BEEP.format(48000)} {H264} -c:a aac part.ts"
    )
    Path("in.ts").write_bytes(part.read_bytes() * 2)
    output_path = run_identity_model("in.ts", "out.mp4")
    times, loud = MediaInfo(output_path).timestamps, find_loud_timestamps(output_path)
    assert len(times) == 60 and np.diff(times) == pytest.approx(0.1, abs=0.06)
    assert loud[loud > 4][0] == pytest.approx(times[50], abs=0.05)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_run_preserves_pixel_aspect_ratio(run_identity_model, suffix):
    source = run_ffmpeg(
        f"{build_pattern_input('96x108', seconds=0.2)} -vf setsar=2/1 {H264} wide.mp4"
    )
    assert (
        MediaInfo(run_identity_model(source, f"out.{suffix}")).video["display_aspect_ratio"]
        == "16:9"
    )


@pytest.mark.parametrize(
    ("matrix", "upright", "aspect"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1), "1:2"),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2), "2:1"),
        ((0, -1, 1, 0), np.rot90, "1:2"),
        ((-1, 0, 0, 1), np.fliplr, "2:1"),
    ],
)
def test_run_applies_display_matrix(run_identity_model, matrix, upright, aspect):
    source = run_ffmpeg(f"{build_pattern_input(seconds=0.1)} -vf setsar=2/1 {H264} in.mp4")
    stored, content = decode_frames(source)[0], bytearray(source.read_bytes())
    struct.pack_into(">2i4x2i", content, content.index(b"tkhd") + 44, *np.array(matrix) << 16)
    source.write_bytes(content)
    output_path = run_identity_model(source, "out.mp4", "--quality 0")
    assert np.abs(decode_frames(output_path)[0] - upright(stored)).mean() < 2
    assert MediaInfo(output_path).video["sample_aspect_ratio"] == aspect


@pytest.mark.parametrize("tag", ["-colorspace bt709", ""])
def test_run_preserves_hd_colours_with_or_without_tags(run_identity_model, monkeypatch, tag):
    untag = "" if tag else "-vf setparams=colorspace=unknown"
    source = run_ffmpeg(f"{build_bars_input('1280x720')} {untag} {H264} {tag} -qp 0 bars.mp4")
    output_path = run_identity_model(source, "out.mp4")
    expected = decode_frames(source, "scale=in_color_matrix=bt709")[0, 100, 100::135]
    assert expected[4] == pytest.approx([0, 191, 0], abs=2)
    assert np.abs(decode_frames(output_path)[0, 100, 100::135] - expected).max() <= 2
    video = MediaInfo(output_path).video
    assert {video[f"color_{key}"] for key in ("space", "transfer", "primaries")} == {"bt709"}

    raw = []
    monkeypatch.setattr("edge_derain.runtime.media.raw.write_raw_frame", raw.append)
    run_identity_model(source, "-")
    assert np.abs(raw[0][100, 100::135] - expected).max() <= 2


@pytest.mark.parametrize(
    "ffmpeg_arguments",
    [
        f"{H264} -qp 0 in.mp4",
        f"-vf scale=out_range=pc {H264} -color_range pc -colorspace bt709 -qp 0 in.mkv",
        "-c:v mjpeg -pix_fmt yuvj422p -q:v 1 in.avi",
        "-c:v rawvideo -pix_fmt yuyv422 in.avi",
        "-c:v rawvideo -pix_fmt nv12 in.nut",
        "-c:v png in.mov",
        "-c:v ffv1 -pix_fmt gray in.mkv",
        "-c:v ffv1 -pix_fmt gbrp10le in.mkv",
        "-vf scale=321:181 -c:v ffv1 -pix_fmt yuv420p in.mkv",
    ],
)
def test_run_preserves_colours_of_other_pixel_formats(run_identity_model, ffmpeg_arguments):
    source = run_ffmpeg(f"{build_bars_input('320x180')} {ffmpeg_arguments}")
    sample_points = np.s_[0, 30, 20:320:35]
    assert (
        np.abs(
            decode_frames(run_identity_model(source, "out.mp4"))[sample_points]
            - decode_frames(source)[sample_points]
        ).max()
        <= 3
    )


def test_run_restores_clipped_levels_where_residual_is_small(run_with_derainer):
    source = run_ffmpeg(f"-f lavfi -i nullsrc=s=64x48:d=0.04,geq=250:128:128 {H264} -qp 0 in.mp4")

    def remove_streak(frame):
        frame = frame.copy()
        frame[:, :2], frame[:, 2:4] = 0, 254
        return frame

    run_with_derainer(FakeDerainer(remove_streak), f"{source} --out out.mp4 --quality 0")
    assert list(read_ffmpeg_output("out.mp4", "-f rawvideo")[:6]) == [16, 16, 249, 249, 250, 250]


def test_run_encodes_unmodified_frame_bit_exactly(run_identity_model):
    source = run_ffmpeg(f"{build_pattern_input(seconds=0.2)} {H264} in.mp4")
    output_path = run_identity_model(source, "out.mp4", "--quality 0")
    assert read_ffmpeg_output(output_path, "-f rawvideo") == read_ffmpeg_output(
        source, "-f rawvideo"
    )


def read_10_bit_samples(path):
    return np.frombuffer(
        read_ffmpeg_output(path, "-pix_fmt yuv420p10le -f rawvideo"), np.uint16
    ).astype(int)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_run_preserves_hdr_bit_depth_and_tags(run_with_derainer, transfer):
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    source = run_ffmpeg(
        "-f lavfi -i \"nullsrc=s=256x64:d=0.08,format=yuv420p10le,geq='300+X':500:540\" "
        f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc -c:v libx265 "
        f"-x265-params 'log-level=none:lossless=1:master-display={display}:max-cll=900,300' in.mp4"
    )
    assert (
        run_with_derainer(make_offset_derainer(-5), f"{source} --out out.mp4 --quality 0").status
        == 0
    )
    before, after = MediaInfo(source), MediaInfo("out.mp4")
    for key in "pix_fmt", "color_space", "color_transfer", "color_primaries", "color_range":
        assert after.video[key] == before.video[key]
    residual = (read_10_bit_samples("out.mp4") - read_10_bit_samples(source))[: 256 * 96]
    assert set(residual[: 256 * 64]) <= {-16, -17, -18}  # 5 levels of 255 are 17.2 of 876
    assert np.abs(residual[256 * 64 :]).max() <= 1
    written = Path("out.mp4").read_bytes()
    assert f"mastering-display={display} cll=900,300".encode() in written


@pytest.mark.parametrize("order", ["top", "bottom"])
def test_run_deinterlaces_and_keeps_frame_count(run_identity_model, order):
    moving_edge = "-f lavfi -i \"nullsrc=s=128x64:r=20:d=1,geq='if(lt(X,10+5*N),200,40)':128:128\""
    interlace_options = f"-vf tinterlace=interleave_{order},setfield={order[0]}ff -flags +ildct"
    source = run_ffmpeg(f"{moving_edge} {interlace_options} {H264} -crf 5 in.ts")
    output_path = run_identity_model(source, "out.mp4")
    combing = [
        np.abs(np.diff(decode_frames(path), axis=1))[:, 4:-4].mean()
        for path in (source, output_path)
    ]
    assert combing[1] < combing[0] / 10
    assert MediaInfo(output_path).timestamps == pytest.approx(0.1 * np.arange(10))
    edges = (decode_frames(output_path)[:, 32, :, 0] > 120).sum(axis=1)
    assert edges == pytest.approx(10 + 10 * np.arange(10), abs=1)  # where the first field has it


@pytest.mark.parametrize(
    ("codec", "suffix", "name"),
    [
        ("hevc", "mp4", "hevc"),
        ("vp9", "mkv", "vp9"),
        ("mpeg4", "avi", "mpeg4"),
        ("mjpeg", "mov", "mjpeg"),
    ],
)
def test_codec_option_selects_encoder(run_identity_model, codec, suffix, name):
    source = run_ffmpeg(f"{build_bars_input('320x180')} {H264} -qp 0 in.mp4")
    output_path = run_identity_model(source, f"out.{suffix}", f"--codec {codec} --quality 10")
    assert MediaInfo(output_path).video["codec_name"] == name
    assert np.abs(decode_frames(output_path) - decode_frames(source))[0, 30, 20::35].max() <= 4


def test_quality_option_controls_file_size(run_identity_model):
    source = run_ffmpeg(f"{build_pattern_input()} {H264} in.mp4")
    best, worst = (Path(run_identity_model(source, f"{q}.mp4", f"--quality {q}")) for q in (10, 40))
    assert best.stat().st_size > 1.5 * worst.stat().st_size


@pytest.mark.parametrize(
    ("codec", "message"),
    [("h246", "no video encoder"), ("aac", "no video"), ("prores", "cannot write")],
)
def test_codec_option_with_unusable_codec_leaves_no_file(run_with_derainer, codec, message):
    run_ffmpeg(f"{build_pattern_input()} {H264} in.mp4")
    outcome = run_with_derainer(make_offset_derainer(0), f"in.mp4 --out out.mp4 --codec {codec}")
    assert outcome.status == 2 and message in outcome.err and not any(Path().glob("out*"))


CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files "
    "--enable-logging=stderr --remote-debugging-pipe --user-data-dir=profile"
)
PLAYER = """<video src="{}" muted autoplay></video><script>
const video = document.querySelector("video");
video.onerror = () => console.log("RESULT refused");
video.onended = () => {{
  const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
  canvas.drawImage(video, 0, 0);
  console.log("RESULT", video.videoWidth, ...canvas.getImageData(160, 30, 1, 1).data, "END");
}};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_output_plays_in_chromium_with_correct_colours(run_identity_model):
    source = run_ffmpeg(
        f"{build_bars_input('320x180')} -f lavfi -i sine=d=0.2 {H264} -colorspace bt709 in.mkv"
    )
    Path("player.html").write_text(
        PLAYER.format(html.escape(run_identity_model(source, "out.mp4")))
    )
    flags = CHROMIUM_FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0)
    # It runs until the debugging pipe, which is our standard input, is closed.
    script = f'exec timeout {TIMEOUT_SECONDS} chromium "$@" 3<&0 4>/dev/null'
    command = ["sh", "-c", script, "sh", *flags, Path("player.html").resolve().as_uri()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as browser:
        line = next(line for line in browser.stderr if b"RESULT" in line)
        browser.communicate()
    width, *green, _ = map(int, re.search(rb"RESULT (.*) END", line)[1].split())
    assert width == 320 and green == pytest.approx([0, 191, 0], abs=12)
