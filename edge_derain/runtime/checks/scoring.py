"""Running clips of pairs through models, and counting their errors."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Sequence

from edge_derain.runtime.checks.error_histogram import ErrorHistogram
from edge_derain.runtime.checks.probe import NamedPair
from edge_derain.runtime.inference.derained import Derained
from edge_derain.runtime.inference.loaded_model import LoadedModel
from edge_derain.runtime.inference.temporal.stream import Stream

# The errors of neighbouring frames are correlated, so the bootstrap resamples scenes of up to this
# many frames.
SCENE_FRAME_COUNT = 8

StreamFactory = Callable[[], Stream]
"""Opens a stream with an empty history."""
Clips = Iterable[Iterable[NamedPair]]


def open_stream_like_standalone(loaded: LoadedModel) -> Stream:
    """Open a stream that computes what the standalone video model does."""
    return Stream(loaded, always_on=True, align=False)


def derain_side_by_side(
    stream_factories: Sequence[StreamFactory], clips: Clips
) -> Iterator[tuple[int, NamedPair, tuple[Derained, ...]]]:
    """Yield each pair's scene index, the pair, and every model's result, reading each pair once.

    Each clip gets new streams. The models must be of one kind, so that their delays are equal.
    """
    scene_index = -1
    for clip in clips:
        streams = [open_stream() for open_stream in stream_factories]
        for frame_index, results in enumerate(_derain_clip(streams, clip)):
            scene_index += frame_index % SCENE_FRAME_COUNT == 0
            yield scene_index, results[0].payload, results


def derain_clips(
    open_stream: StreamFactory, clips: Clips
) -> Iterator[tuple[int, NamedPair, Derained]]:
    """Derain each clip in a new stream, and yield the scene index, pair and result."""
    for scene_index, pair, (result,) in derain_side_by_side([open_stream], clips):
        yield scene_index, pair, result


def count_errors(open_stream: StreamFactory, clips: Clips) -> ErrorHistogram:
    """Derain the clips and count the errors against their clean frames."""
    counts = ErrorHistogram()
    for scene_index, pair, result in derain_clips(open_stream, clips):
        counts.add(pair.rainy, pair.clean, result.image, result.codes, scene_index)
    return counts


def _derain_clip(
    streams: Sequence[Stream], clip: Iterable[NamedPair]
) -> Iterator[tuple[Derained, ...]]:
    for pair in clip:
        yield from zip(*(stream.push(pair.rainy, payload=pair) for stream in streams))
    yield from zip(*(stream.flush() for stream in streams))
