"""Frames that stay in YUV, and the decoder's and the encoder's options at their limits."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, decode_frames, run_ffmpeg
from helpers.runner import make_offset_derainer

import edge_derain
from edge_derain.runtime.media.camera import Camera
from edge_derain.runtime.media.decoder import open_input


@pytest.fixture
def raw_video():
    return run_ffmpeg(
        "-f lavfi -i testsrc2=s=64x48:r=10:d=0.2 -c:v rawvideo -pix_fmt yuv420p in.nut"
    )


def test_device_frames_outlive_the_driver_buffers(raw_video, monkeypatch):
    with open_input(str(raw_video)) as container:
        packet = next(container.demux())
        expected = np.frombuffer(bytes(packet), np.uint8)[: 64 * 48].reshape(48, 64)
        device = SimpleNamespace(
            streams=container.streams,
            format=container.format,
            demux=lambda: iter([packet]),
            close=lambda: packet.update(bytes(packet.size)),  # V4L2 unmaps its buffers instead
        )
        monkeypatch.setattr("edge_derain.runtime.media.camera.open_device", lambda *_: device)
        with closing(Camera("/dev/video0")) as camera:
            frame = camera.peek_first_frame()
            device.close()
    assert np.array_equal(frame.pixels.to_luma(), expected)


def test_change_of_size_and_matrix_preserves_colours(run_with_derainer):
    source = Path("in.ts")
    source.write_bytes(
        b"".join(
            run_ffmpeg(
                f"-f lavfi -i color=0xc04030:s={size}:r=10:d=0.2,format=rgb24 -pix_fmt yuv420p "
                f"-vf scale=out_color_matrix={matrix} -colorspace {matrix} -c:v libx264 part.ts"
            ).read_bytes()
            for size, matrix in (("96x64", "bt709"), ("48x32", "smpte170m"))
        )
    )
    assert run_with_derainer(make_offset_derainer(-20), f"{source} --out out.mp4").status == 0
    frames = decode_frames("out.mp4")
    assert frames.shape == (4, 64, 96, 3)
    assert np.abs(frames - (np.array([0xC0, 0x40, 0x30]) - 20)).max() <= 4


def test_bitrate_option_limits_quality_zero(run_identity_model):
    source = run_ffmpeg("-f lavfi -i testsrc2=s=160x96:r=10:d=2 -vf noise=alls=30:allf=t in.y4m")
    output_path = run_identity_model(source, "out.mp4", "--quality 0 --bitrate 120k")
    assert int(MediaInfo(output_path).video["bit_rate"]) < 120_000 * 3 / 2  # a buffer of 1 s in 2


@pytest.mark.parametrize("codec", ["ffv1", "prores"])
def test_bitrate_option_rejects_codec_without_rate_control(run_with_derainer, raw_video, codec):
    outcome = run_with_derainer(None, f"{raw_video} --out out.mkv --codec {codec} --bitrate 1M")
    assert outcome.status == 2 and "cannot limit its bit rate" in outcome.err


def test_hevc_accepts_more_threads_than_its_frame_thread_limit(run_identity_model, raw_video):
    output_path = run_identity_model(raw_video, "out.mp4", "--codec hevc --threads 20")
    assert len(MediaInfo(output_path).frames) == 2


def test_missing_hardware_decoder_is_reported_once(run_with_derainer, raw_video):
    Path("other.nut").write_bytes(raw_video.read_bytes())
    arguments = f"{raw_video} other.nut --out results --hwaccel nonsense"
    outcome = run_with_derainer(make_offset_derainer(0), arguments)
    assert outcome.status == 2 and outcome.err.count("error:") == 1


def test_read_video_rejects_hwaccel_without_device_or_for_images(raw_video):
    Path("frames").mkdir()
    run_ffmpeg(f"-i {raw_video} frames/%d.png")
    for path, message in (raw_video, "no hardware decoder|too old"), ("frames", "does not apply"):
        with pytest.raises(edge_derain.DerainError, match=message):
            edge_derain.read_video(path, hwaccel="nonsense").__enter__()


def test_bench_footage_rejects_a_camera(cli):
    outcome = cli("bench", "--footage", "rtsp://admin:secret@camera.invalid/stream")
    assert outcome.status == 2 and "takes a file" in outcome.err and "secret" not in outcome.err
