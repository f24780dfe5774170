"""The state of the standalone video model: `Stream` for a fixed camera, as ONNX operators."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from edge_derain.formats.onnx_writer import OnnxWriter
from edge_derain.formats.standalone_guard import add_samples
from edge_derain.runtime.inference.standalone import NEXT_STATE, STATE
from edge_derain.runtime.inference.temporal import stream
from edge_derain.runtime.inference.temporal.changes import ZERO_DIFFERENCE

# OpenCV's fixed-point BT.601 coefficients. Every partial sum is exact in float32.
_LUMA_WEIGHTS = 9798 / 2**15, 19235 / 2**15, 3735 / 2**15
_HISTORY_LENGTH = stream.MAX_RAIN_FRAME_COUNT
_STEPS_PER_LEVEL = 255 / stream.MAX_BASELINE_DIFFERENCE  # of a stored RMS difference


class VideoState:
    """Reads `state` and writes `next_state`. A call derains the frame of the call before it.

    The state is a flat uint8 tensor with these parts, in order:

    - the pending RGB frame, and its luma;
    - the history: the luma of the last result, and of the frames before the pending one;
    - the number of frames received, up to 2, not counting duplicates;
    - the number of consecutive duplicates;
    - the recent RMS differences between frames, in which 0 marks an empty entry.

    Duplicate frames leave the history unchanged, so each is derained against the same predecessors.
    """

    def __init__(self, writer: OnnxWriter, next_frame: str, shape: Sequence[int]) -> None:
        self._writer, self._add = writer, writer.add_operator
        self._frame_shape, self._next_frame = shape, next_frame
        height, width = shape
        pixel_count = height * width
        lengths = [3 * pixel_count, *[pixel_count] * (1 + _HISTORY_LENGTH)]
        lengths += [1, 1, stream.BASELINE_FRAME_COUNT]
        self._shape = 1, sum(lengths)
        frame, *planes, frame_count, repeat_count, differences = writer.add_split(
            writer.add_uint8_input(STATE, self._shape), lengths, axis=1
        )
        writer.name_prefix = STATE
        self.frame = writer.add_reshape(frame, (1, height, width, 3))
        """The frame to derain, as an NHWC level tensor."""
        self.luma, *self._history = (writer.add_reshape(p, (1, height, width)) for p in planes)
        self._next_luma = self.add_luma(next_frame)
        self._frame_count = self._to_float(frame_count)
        self._is_repeat, self._next_counters = self._add_repeat_detection(
            self._to_float(repeat_count), self._to_float(differences)
        )
        self._next_history: list[str] = []

    def add_luma(self, image: str) -> str:
        """Add `rgb_to_luma` of an NHWC level tensor."""
        add, planes = self._add, self._writer.add_planes(image, self._frame_shape, channels=3)
        luma = self._writer.add_float_constant(0.5)
        for plane, weight in zip(planes, _LUMA_WEIGHTS, strict=True):
            luma = add("Add", add("Mul", self._to_float(plane), weight), luma)
        return self._writer.add_truncation(luma)

    def add_changes(self) -> list[str]:
        """Add `compute_frame_differences`, and return its channels as level tensors."""
        add, writer = self._add, self._writer
        writer.name_prefix = "differences"
        has_history = add("Relu", add("Sub", self._frame_count, 1))
        has_next_frame = add("Where", self._is_repeat, 0, 1)
        neighbours = [
            (self._history[0], has_history),
            (self._history[1], has_history),
            (self._next_luma, has_next_frame),
        ]
        channels = []
        for neighbour, is_present in neighbours:
            difference = add("Sub", self._to_float(self.luma), self._to_float(neighbour))
            difference = add("Clip", add("Add", difference, ZERO_DIFFERENCE), 0, 255)
            # The product is MISSING, which is 0, without the neighbour.
            channels.append(writer.add_truncation(add("Mul", difference, is_present)))
        minimum = add("Min", self._to_float(channels[0]), self._to_float(channels[2]))
        return [*channels, writer.add_truncation(minimum)]

    def add_update(self, result_luma: str) -> None:
        """Add the new history, given the luma of the derained frame."""
        add, writer = self._add, self._writer
        writer.name_prefix = "history"
        recent_luma = [self.luma, *self._history[1:]]
        darkest = reduce(partial(add, "Min"), map(self._to_float, recent_luma))
        clamped_luma = writer.add_truncation(add("Max", self._to_float(result_luma), darkest))
        updated = [clamped_luma, *recent_luma[:-1]]
        planes = [*dict.fromkeys([*updated, *self._history])]
        kept_indices, updated_indices = (
            writer.add_constant([*map(planes.index, history)], np.int32)
            for history in (self._history, updated)
        )
        indices = add(
            "Where", writer.add_reshape(self._is_repeat, [1]), kept_indices, updated_indices
        )
        self._next_history = [add("Gather", add("Concat", *planes, axis=0), indices)]

    def mark_output(self) -> None:
        writer = self._writer
        writer.name_prefix = NEXT_STATE
        parts = [self._next_frame, self._next_luma, *self._next_history, *self._next_counters]
        state = self._add("Concat", *(writer.add_reshape(part, (1, -1)) for part in parts), axis=1)
        writer.mark_uint8_output(NEXT_STATE, state, self._shape)

    def _to_float(self, levels: str) -> str:
        return self._writer.add_float_conversion(levels)

    def _add_repeat_detection(self, repeat_count: str, differences: str) -> tuple[str, list[str]]:
        """Return whether the next frame duplicates the pending one, and the updated counters."""
        add, writer = self._add, self._writer
        writer.name_prefix = "repeats"
        deltas = add(
            "Sub",
            *(
                add_samples(writer, luma, self._frame_shape)
                for luma in (self._next_luma, self.luma)
            ),
        )
        difference = add("Sqrt", add("ReduceMean", add("Mul", deltas, deltas)))
        difference = add("Mul", writer.add_reshape(difference, (1, 1)), _STEPS_PER_LEVEL)
        # The largest entry substitutes for the empty ones, so the baseline is 0 only if all are.
        entries = add(
            "Where", add("Less", differences, 1), add("ReduceMax", differences), differences
        )
        threshold = add("Mul", add("ReduceMin", entries), stream.REPEAT_FRACTION)
        has_pending = add("Greater", self._frame_count, 0)
        is_similar = add("And", add("LessOrEqual", difference, threshold), has_pending)

        repeat_count = add("Min", add("Add", repeat_count, 1), stream.MAX_REPEAT_COUNT + 1)
        is_repeat = add(
            "And", is_similar, add("LessOrEqual", repeat_count, stream.MAX_REPEAT_COUNT)
        )
        frame_count = add("Min", add("Add", self._frame_count, 1), 2)
        entry = add("Where", has_pending, add("Clip", add("Add", difference, 0.5), 1, 255), 0)
        kept_entries = writer.add_slice(differences, (1, stream.BASELINE_FRAME_COUNT - 1), (1, 1))
        counters = [
            add("Where", is_repeat, self._frame_count, frame_count),
            add("Where", is_similar, repeat_count, 0),
            add("Where", is_similar, differences, add("Concat", entry, kept_entries, axis=1)),
        ]
        return is_repeat, [*map(writer.add_truncation, counters)]
