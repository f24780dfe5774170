"""`run` on live sources with a fake clock, and on local cameras."""

import threading
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from helpers.ffmpeg import MediaInfo, decode_frames
from helpers.runner import (
    TIMEOUT_SECONDS,
    FakeDerainer,
    make_numbered_frames,
    make_offset_derainer,
    wait_until,
)

from edge_derain.runtime.media import camera, raw, recorder
from edge_derain.runtime.media.live import LiveSource
from edge_derain.runtime.pipeline import status

FRAMES = make_numbered_frames(50)
LIVE = "- --size 64x48 --live"


class FakeCamera:
    """Yields `FRAMES` at `timestamps` on a fake clock, each after the previous is consumed."""

    def __init__(self, monkeypatch, timestamps):
        self.now, self.model, self._timestamps = 0.0, make_offset_derainer(0), timestamps
        monkeypatch.setattr(LiveSource, "get_current_timestamp", lambda _: self.now)
        monkeypatch.setattr(raw, "read_raw_frames", self._iter_frames)

    def _iter_frames(self, *_):
        for frame, timestamp in zip(FRAMES, self._timestamps):
            self.on_frame(timestamp)
            self.now = timestamp
            yield frame
            # The first frame is pushed twice: once to compile the network.
            wait_until(lambda t=timestamp: self.model.timestamps[1:][-1:] == [t])

    def on_frame(self, timestamp):
        pass


SLOWING_TIMESTAMPS = [n / 25 for n in range(25)] + [1 + n / 5 for n in range(16)]


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_live_recording_keeps_wall_clock_timestamps_when_frame_rate_drops(
    run_with_derainer, monkeypatch, suffix
):
    model = FakeCamera(monkeypatch, SLOWING_TIMESTAMPS).model
    assert run_with_derainer(model, f"{LIVE} --out a.{suffix}").out == f"a.{suffix}\n"
    assert MediaInfo(f"a.{suffix}").timestamps == pytest.approx(SLOWING_TIMESTAMPS, abs=0.001)
    assert "never replaced" in run_with_derainer(model, f"{LIVE} --out a.{suffix}").err


def test_raw_writer_duplicates_frames_to_keep_constant_rate(run_with_derainer, monkeypatch):
    written = []
    monkeypatch.setattr(raw, "write_raw_frame", written.append)
    run_with_derainer(FakeCamera(monkeypatch, SLOWING_TIMESTAMPS).model, f"{LIVE} --out -")
    assert np.array_equal(written, FRAMES[[*range(25), *np.repeat(range(25, 40), 5), 40]])


def test_raw_writer_drops_frames_above_its_rate(run_with_derainer, monkeypatch):
    written = []
    monkeypatch.setattr(raw, "write_raw_frame", written.append)
    run_with_derainer(
        FakeCamera(monkeypatch, SLOWING_TIMESTAMPS[:25]).model, f"{LIVE} --out - --fps 5"
    )
    assert len(written) == pytest.approx(5, abs=2)


def test_live_segments_contain_each_frame_once_and_sum_to_duration(run_with_derainer, monkeypatch):
    model = FakeCamera(monkeypatch, SLOWING_TIMESTAMPS).model
    names = run_with_derainer(
        model, f"{LIVE} --out a.mkv --lossless --segment 1.3 --seconds 3.9"
    ).out.split()
    assert names == sorted(path.name for path in Path().iterdir()) and len(names) == 3
    assert np.array_equal(np.concatenate([decode_frames(name) for name in names]), FRAMES[:40])
    assert [MediaInfo(name).duration for name in names] == pytest.approx([1.4, 1.2, 1.3], abs=0.002)
    assert "creation_time" in MediaInfo(names[0]).tags


def test_live_outage_writes_placeholders_with_wall_clock_timestamps(run_with_derainer, monkeypatch):
    fake_camera, written = FakeCamera(monkeypatch, [0, 0.1, 71.1, 71.2]), []

    def simulate_outage(timestamp):
        if timestamp == 71.1:
            fake_camera.now = 40
            wait_until(lambda: len(written) > 3)

    fake_camera.on_frame = simulate_outage
    monkeypatch.setattr(status, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        status.RunStatus, "record_frame", _wrap_with_spy(status.RunStatus.record_frame, written)
    )
    outcome = run_with_derainer(fake_camera.model, f"{LIVE} --out a.mkv --lossless --name gate")
    frames, timestamps = decode_frames("a.mkv"), MediaInfo("a.mkv").timestamps
    assert np.array_equal(frames[[0, 1, -2, -1]], FRAMES[:4])
    assert timestamps[[0, 1, 2, 3, -2, -1]] == pytest.approx([0, 0.1, 2.1, 39.5, 71.1, 71.2])
    assert (
        frames[2, 0, 0].tolist() == [0, 0, 128] and frames[2].min(axis=2).max() > 128
    )  # white text
    assert "gate: no frame from the camera for 40 s" in outcome.err


def _wrap_with_spy(method, calls):
    return lambda *arguments: (method(*arguments), calls.append(arguments))


def test_live_run_skips_to_newest_frame_and_starts_timer_after_compilation(
    run_with_derainer, monkeypatch
):
    compiling, all_sent, now = threading.Event(), threading.Event(), [0]

    def iter_frames(*_):
        yield FRAMES[0]
        compiling.wait(TIMEOUT_SECONDS)
        for now[0], frame in enumerate(FRAMES[1:], 1):
            yield frame
        all_sent.set()

    def run_slow_model(frame):
        compiling.set()
        all_sent.wait(TIMEOUT_SECONDS)
        return frame

    monkeypatch.setattr(LiveSource, "get_current_timestamp", lambda _: now[0])
    monkeypatch.setattr(raw, "read_raw_frames", iter_frames)
    outcome = run_with_derainer(
        FakeDerainer(run_slow_model), f"{LIVE} --lossless --seconds 1 --out a.mkv"
    )
    assert outcome.status == 0 and "dropped 49" in outcome.err
    assert np.array_equal(decode_frames("a.mkv"), FRAMES[-1:])


def test_camera_without_frames_reports_raspberry_pi_hint(run_with_derainer, monkeypatch):
    unplugged = threading.Event()

    def open_blocked_device(*_):
        unplugged.wait(TIMEOUT_SECONDS)
        raise OSError

    monkeypatch.setattr(camera, "open_device", open_blocked_device)
    monkeypatch.setattr(camera, "_DEVICE_TIMEOUT_SECONDS", 0)
    outcome = run_with_derainer(make_offset_derainer(0), "/dev/video0 --out a.mkv")
    unplugged.set()
    assert outcome.status == 2 and "rpicam-vid" in outcome.err and not Path("a.mkv").exists()


def test_camera_with_missing_device_fails_immediately(run_with_derainer):
    outcome = run_with_derainer(make_offset_derainer(0), "/dev/video-absent --out a.mkv")
    assert outcome.status == 2 and "Check its cable" in outcome.err


def test_segment_dates_follow_system_clock_correction(run_with_derainer, monkeypatch):
    """The clock of a board without a battery is set from 1970 to 2027 during the first segment."""

    class CorrectedDatetime(datetime):
        @classmethod
        def now(cls, tz):
            is_corrected = any(Path().iterdir()) and len(fake_camera.model.timestamps) > 15
            return datetime(2027 if is_corrected else 1970, 6, 1, tzinfo=tz)

    fake_camera = FakeCamera(monkeypatch, SLOWING_TIMESTAMPS)
    monkeypatch.setattr(recorder, "datetime", CorrectedDatetime)
    names = run_with_derainer(fake_camera.model, f"{LIVE} --out a.mkv --segment 1.5").out.split()
    assert [name[2:6] for name in names] == ["1970", "2027", "2027"]
    assert [MediaInfo(name).tags["creation_time"][:4] for name in names] == ["1970", "2027", "2027"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_live_segment_is_playable_whenever_it_has_its_final_name(
    run_with_derainer, monkeypatch, suffix
):
    """SIGKILL leaves a file as it is between two writes, so each name's first content is probed."""
    first_contents, record_frame = {}, status.RunStatus.record_frame

    def copy_new_files(*arguments):
        for path in Path().glob(f"a-*Z.{suffix}"):
            first_contents.setdefault(path.name, path.read_bytes())
        record_frame(*arguments)

    monkeypatch.setattr(status.RunStatus, "record_frame", copy_new_files)
    model = FakeCamera(monkeypatch, SLOWING_TIMESTAMPS).model
    outcome = run_with_derainer(model, f"{LIVE} --out a.{suffix} --segment 2.1")
    assert sorted(first_contents) == outcome.out.split() and len(first_contents) == 2
    for content in first_contents.values():
        Path("copy").write_bytes(content)
        assert len(decode_frames("copy"))
