"""Read a camera's compressed packets in a thread of their own, and note their arrival times."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, Iterator, NamedTuple

import av
import numpy as np

from edge_derain.runtime.media.prefetch import PrefetchQueue

_MAX_PACKET_COUNT = 4096  # 15 s of video and audio need about 2000
_MAX_GAP_IN_BURST_SECONDS = 0.1


class StreamLostError(Exception):
    """The camera is connected but delivers no video."""


class ReceivedPacket(NamedTuple):
    packet: Any
    arrival: float
    estimated_timestamp: float | None = None
    """Set for a format without timestamps."""


def start_demuxing(
    container: Any, video_index: int, get_time: Callable[[], float], timeout: float, is_device: bool
) -> PrefetchQueue[ReceivedPacket]:
    """Queue the packets of `container`, until it has no video packet for `timeout` seconds.

    Close the queue, and wait for its thread, before closing `container`. With `is_device`, the
    packets are copied: V4L2's are driver buffers, which closing `container` unmaps, and the planes
    of an uncompressed frame are views of its packet.
    """

    def iter_packets() -> Iterator[ReceivedPacket]:
        deadline = get_time() + timeout
        packets = container.demux()
        for packet in map(_copy_packet, packets) if is_device else packets:
            arrival = get_time()
            if packet.size and packet.stream.index == video_index:
                deadline = arrival + timeout
            if arrival > deadline:
                raise StreamLostError("it sends no video")
            if packet.size:
                yield ReceivedPacket(packet, arrival)

    return PrefetchQueue(iter_packets(), _MAX_PACKET_COUNT)


def _copy_packet(packet: Any) -> Any:
    if not packet.size:
        return packet
    copy = av.Packet(packet.size)
    copy.update(packet)
    for name in "stream", "pts", "dts", "is_keyframe":
        setattr(copy, name, getattr(packet, name))
    return copy


def estimate_timestamps(
    packets: PrefetchQueue[ReceivedPacket], request_time: float
) -> Iterator[ReceivedPacket]:
    """Timestamp packets by arrival, spacing those of a burst evenly over the gap before it.

    `request_time` is when the stream was requested, which approximates its first frame's time.
    """
    previous_end, packet_count = request_time, 0
    for first in packets:
        gap = first.arrival - previous_end
        mean_interval = (previous_end - request_time) / packet_count if packet_count else gap
        max_gap = min(gap / 10, mean_interval / 2, _MAX_GAP_IN_BURST_SECONDS)
        burst = [first]
        with suppress(av.FFmpegError, StreamLostError):  # the next `pop` raises it again
            while burst[-1].arrival < first.arrival + gap:
                following = packets.peek(max_gap)
                if following is None or following.arrival > burst[-1].arrival + max_gap:
                    break
                burst.append(following)
                packets.pop()
        interval_count = len(burst) - (not packet_count)
        timestamps = np.linspace(burst[-1].arrival, previous_end, interval_count + 1)
        for received, timestamp in zip(burst, timestamps[: len(burst)][::-1]):
            yield received._replace(estimated_timestamp=float(timestamp))
        previous_end, packet_count = burst[-1].arrival, packet_count + len(burst)
