"""`run --bitrate`, `--scale`, `--hwaccel` and `--threads`."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, read_ffmpeg_output, run_ffmpeg
from helpers.runner import FakeDerainer, make_offset_derainer

from edge_derain.runtime.media.decoder import Decoder, Decoding, open_input


@pytest.fixture(scope="module")
def noisy_video(tmp_path_factory):
    return run_ffmpeg(
        "-f lavfi -i testsrc2=s=160x96:r=10:d=6 -vf noise=alls=30:allf=t -c:v libx264 "
        f"-preset ultrafast {tmp_path_factory.mktemp('noisy')}/noisy.mp4"
    )


@pytest.fixture
def short_video():
    return run_ffmpeg("-f lavfi -i smptehdbars=s=320x180:r=5:d=0.4 -qp 0 in.mp4")


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "mpeg4"])
def test_bitrate_option_limits_the_bit_rate(run_identity_model, noisy_video, codec):
    def measure_bit_rate(options):
        output_path = run_identity_model(noisy_video, "out.mp4", f"--codec {codec} {options}")
        return int(MediaInfo(output_path).video["bit_rate"])

    unlimited, limited = (measure_bit_rate(f"--quality 5 {o}") for o in ("", "--bitrate 120k"))
    assert unlimited > 240_000 and 60_000 < limited < 120_000 * 7 / 6  # and a buffer of 1 s in 6


def test_bitrate_option_does_not_inflate_a_smaller_video(run_identity_model, short_video):
    sizes = [
        Path(run_identity_model(short_video, "out.mp4", options)).stat().st_size
        for options in ("", "--bitrate 5M")
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)


@pytest.mark.parametrize("bit_rate", ["800", "fast", "1e6", "2000M"])
def test_bitrate_option_rejects_invalid_value(cli, capsys, bit_rate):
    with pytest.raises(SystemExit):
        cli("run", "in.mp4", "--out", "out.mp4", "--bitrate", bit_rate)
    assert "must be bits per second" in capsys.readouterr().err


def test_bitrate_option_conflicts_with_lossless(cli):
    outcome = cli("run", "in.mp4", "--out", "out.mkv", "--bitrate", "1M", "--lossless")
    assert outcome.status == 2 and "--bitrate" in outcome.err


@pytest.mark.parametrize("size", [(160, 90), (120, 90)])
def test_scale_option_scales_before_the_model(run_with_derainer, short_video, size):
    model_sizes = set()

    def record_size(frame):
        model_sizes.add(frame.shape[1::-1])
        return frame

    arguments = "{} --out out.mp4 --quality 0 --scale {}x{}".format(short_video, *size)
    assert run_with_derainer(FakeDerainer(record_size), arguments).status == 0
    assert model_sizes == {size}
    assert MediaInfo("out.mp4").video["display_aspect_ratio"] == "16:9"
    filters = "-vf scale={}:{}:flags=area".format(*size)
    expected, scaled = (
        np.frombuffer(read_ffmpeg_output(path, f"{options} -f rawvideo"), np.uint8).astype(int)
        for path, options in ((short_video, filters), ("out.mp4", ""))
    )
    assert np.abs(scaled - expected).mean() < 0.5


@pytest.mark.parametrize("device", ["nonsense", "cuda:99", "drm:/dev/dri/missing"])
def test_hwaccel_option_fails_without_the_device(run_with_derainer, short_video, device):
    arguments = f"{short_video} --out out.mp4 --hwaccel {device}"
    outcome = run_with_derainer(make_offset_derainer(0), arguments)
    assert outcome.status == 2 and re.search("hardware decoder|too old for --hwaccel", outcome.err)
    assert not any(Path().glob("out*"))


def test_nv12_as_from_a_hardware_decoder_keeps_its_samples(run_identity_model):
    source = run_ffmpeg("-f lavfi -i testsrc2=s=64x48:d=0.1 -c:v rawvideo -pix_fmt nv12 in.nut")
    output_path = run_identity_model(source, "out.mp4", "--quality 0")
    expected = read_ffmpeg_output(source, "-pix_fmt yuv420p -f rawvideo")
    assert read_ffmpeg_output(output_path, "-f rawvideo") == expected


@pytest.mark.parametrize("thread_count", [1, 2])
def test_threads_option_limits_the_encoder(run_identity_model, short_video, thread_count):
    output_path = run_identity_model(short_video, "out.mp4", f"--threads {thread_count}")
    assert f" threads={thread_count} ".encode() in Path(output_path).read_bytes()  # x264's settings


@pytest.mark.parametrize("thread_count", [1, 3])
def test_decoding_limits_the_decoder_threads(short_video, thread_count):
    with open_input(str(short_video)) as container:
        stream = container.streams.video[0]
        decoder = Decoder(stream, "video", Decoding(thread_count))
        assert [frame for packet in container.demux() for frame in decoder.decode(packet)]
        assert stream.codec_context.thread_count == thread_count
