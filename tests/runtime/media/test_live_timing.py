"""The clock and the drop policy of live sources, on simulated time."""

import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_derain.runtime.media.live_clock import (
    HISTORY_SECONDS,
    MAX_DRIFT_SECONDS,
    MAX_INITIAL_LEAD_SECONDS,
    LiveClock,
)
from edge_derain.runtime.media.live_queue import (
    MIN_TOLERANCE_SECONDS,
    LiveFrameQueue,
    ScheduledFrame,
)
from edge_derain.runtime.media.prefetch import PrefetchQueue
from edge_derain.runtime.media.received_packets import ReceivedPacket, estimate_timestamps
from edge_derain.runtime.media.source import Frame, VideoFormat

FPS = 15
CAPTURE_TIMES = np.arange(1, 60 * FPS + 1) / FPS


def get_burst_arrivals(interval):
    """Return the arrival times through a link that releases its data every `interval` seconds."""
    return np.ceil(CAPTURE_TIMES / interval - 1e-9) * interval if interval else CAPTURE_TIMES


def compute_timestamps(camera_timestamps, arrivals):
    clock = LiveClock()
    return np.array([*map(clock.compute_timestamp, camera_timestamps, arrivals)])


@given(st.lists(st.tuples(st.none() | st.floats(-1e4, 1e4), st.floats(0.002, 30)), max_size=20))
def test_live_clock_is_monotonic_and_bounded_for_any_timestamps(frames):
    clock, arrival, last = LiveClock(), 0, -1
    for camera_timestamp, interval in frames:
        arrival += interval
        timestamp = clock.compute_timestamp(camera_timestamp, arrival)
        assert last < timestamp <= arrival + MAX_INITIAL_LEAD_SECONDS + MAX_DRIFT_SECONDS
        last = timestamp


@settings(max_examples=20)
@given(st.floats(0.1, 3), st.floats(0, 4), st.floats(0, 2))
def test_live_clock_keeps_camera_intervals_through_bursts_and_stalls(interval, stall, probe):
    arrivals = np.maximum(get_burst_arrivals(interval), probe)
    arrivals[(arrivals > 30) & (arrivals < 30 + stall)] = 30 + stall
    timestamps = compute_timestamps(900 + CAPTURE_TIMES, arrivals)
    assert np.diff(timestamps) == pytest.approx(1 / FPS)


def test_live_clock_uses_nominal_step_after_first_frame_without_timestamp():
    clock = LiveClock()
    clock.restart(nominal_step=0.04)
    timestamps = [clock.compute_timestamp(timestamp, 2) for timestamp in (None, 0.04, 0.08)]
    assert timestamps == pytest.approx([2, 2.04, 2.08])


@pytest.mark.parametrize("jump", [-3600, -0.5, 3, 3600])
def test_live_clock_removes_timestamp_jump(jump):
    timestamps = compute_timestamps(CAPTURE_TIMES + jump * (CAPTURE_TIMES > 30), CAPTURE_TIMES)
    assert timestamps == pytest.approx(CAPTURE_TIMES)


@pytest.mark.parametrize("rate", [0, 0.5, 0.97, 1.03, 2])
def test_live_clock_follows_local_clock_if_camera_rate_is_wrong(rate):
    timestamps = compute_timestamps(rate * CAPTURE_TIMES, CAPTURE_TIMES)
    assert np.abs(timestamps - CAPTURE_TIMES).max() < HISTORY_SECONDS + 2 * MAX_DRIFT_SECONDS
    assert timestamps[-1] - timestamps[-1 - 20 * FPS] == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize("interval", [0, 0.4, 1, 2])
def test_estimate_timestamps_spreads_bursts_evenly(interval):
    arrivals = get_burst_arrivals(interval) + np.arange(len(CAPTURE_TIMES)) * 1e-6
    packets = PrefetchQueue([ReceivedPacket(None, arrival) for arrival in arrivals], len(arrivals))
    packets._thread.join()
    timestamps = [packet.estimated_timestamp for packet in estimate_timestamps(packets, 0)]
    assert timestamps == pytest.approx(CAPTURE_TIMES, abs=1.01 / FPS)


def simulate_consumer(arrivals, get_processing_seconds, start_time=0.0):
    """Return the timestamps of the frames that a consumer gets, and their delays since arrival."""
    clock, now, timestamps, delays = LiveClock(), [start_time], [], []
    queue = LiveFrameQueue([], len(arrivals), lambda: now[0], is_buffered=True)
    queue._thread.join()
    pending = [*zip(CAPTURE_TIMES, arrivals)][::-1]

    def enqueue_arrived_frames():
        while pending and pending[-1][1] <= now[0]:
            camera_timestamp, arrival = pending.pop()
            timestamp = clock.compute_timestamp(camera_timestamp, arrival)
            frame = Frame(np.empty((1, 1, 3)), timestamp, VideoFormat(), arrival=arrival)
            queue._items.append(ScheduledFrame(frame, clock.due_time))

    def wait_for_frame(_):
        if not queue._items:
            now[0] = pending[-1][1]
            enqueue_arrived_frames()
        return queue._items[0]

    queue.peek = wait_for_frame
    while pending or queue._items:
        enqueue_arrived_frames()
        frame = queue.pop(0).frame
        timestamps.append(frame.timestamp)
        delays.append(now[0] - frame.arrival)
        now[0] += get_processing_seconds(len(timestamps))
    assert len(timestamps) + queue.dropped_count == len(arrivals)
    return np.array(timestamps), np.array(delays)


@pytest.mark.parametrize("interval", [0, 0.5, 1, 2, 8])
def test_consumer_that_keeps_up_on_average_gets_every_frame(interval):
    timestamps, _ = simulate_consumer(
        get_burst_arrivals(interval), lambda count: 0.8 / FPS if count % 150 else 1.5
    )
    assert len(timestamps) == len(CAPTURE_TIMES)


@pytest.mark.parametrize("interval", [0, 0.5, 2])
@pytest.mark.parametrize("compilation_seconds", [1.9, 3, 20])
def test_compilation_delay_causes_no_drops_after_first_frame(interval, compilation_seconds):
    """Every 3 s, starting with the first frame, the consumer stalls for 1 s."""
    arrivals = get_burst_arrivals(interval)
    timestamps, _ = simulate_consumer(
        arrivals,
        lambda count: 1 if count % (3 * FPS) == 1 else 0.3 / FPS,
        start_time=arrivals[0] + compilation_seconds,
    )
    assert np.diff(timestamps) == pytest.approx(1 / FPS)


@pytest.mark.parametrize("interval", [0, 0.5, 2])
def test_consumer_gets_every_frame_once_overload_ends(interval):
    """After 20 s of overload, the consumer is fast but stalls for 0.6 s every 2 s."""

    def get_processing_seconds(count):
        return 0.2 if count <= 100 else 0.3 / FPS if count % (2 * FPS) else 0.6

    timestamps, _ = simulate_consumer(get_burst_arrivals(interval), get_processing_seconds)
    assert np.diff(timestamps[:100]).max() > 2 / FPS
    assert np.diff(timestamps[-30 * FPS :]) == pytest.approx(1 / FPS)


@pytest.mark.parametrize("interval", [0, 2])
@pytest.mark.parametrize("load", [1.2, 3])
def test_slow_consumer_gets_evenly_spaced_frames_with_low_latency(interval, load):
    timestamps, delays = simulate_consumer(get_burst_arrivals(interval), lambda _: load / FPS)
    assert len(timestamps) == pytest.approx(len(CAPTURE_TIMES) / load, rel=0.02)
    assert np.diff(timestamps).max() < 3 * load / FPS
    assert delays[len(delays) // 2 : -1].max() <= interval + MIN_TOLERANCE_SECONDS + 1e-6


def test_blocked_consumer_leaves_only_newest_frames_queued():
    frames = [Frame(np.empty((1, 1, 3)), timestamp, VideoFormat()) for timestamp in range(50)]
    due_time = time.monotonic() - 1.95
    scheduled = [ScheduledFrame(frame, due_time) for frame in frames]
    queue = LiveFrameQueue(scheduled, 4, time.monotonic, is_buffered=True)
    queue._thread.join()
    assert queue.dropped_count == 46 and queue.pop().frame.timestamp == 49
