"""Training a video model on parallel streams, whose clips and histories stay on the device.

Every stream advances by one frame per turn, reverses at the ends of its clip, and uses its own
previous result as history. A few random streams get a new clip in each turn, so the network sees
histories of any length.
"""

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from edge_derain.data.batches import Batch
from edge_derain.models.prediction import LEVELS_PER_UNIT, Prediction, from_bytes
from edge_derain.runtime.inference.bundle import FRAME
from edge_derain.runtime.inference.temporal.alignment import (
    STATIC_MARGIN,
    STATIC_RATIO,
    STATIC_WINDOW,
)
from edge_derain.runtime.inference.temporal.changes import CHANGES, MISSING, ZERO_DIFFERENCE
from edge_derain.training.samples import Network, Sample

# Groups of streams take turns. If consecutive steps showed the same clips, the optimizer's momentum
# would overfit to them, and the network would oscillate between under- and over-removal.
GROUP_COUNT = 10

# For a new clip: there is no previous frame, or it passed through with all its rain.
FIRST_FRAME_PROBABILITY, RAIN_ONSET_PROBABILITY = 0.2, 0.2
# A history that has lost an object, or has become too dark, must not keep it so.
NEW_HISTORY_CORRUPTION_PROBABILITY, HISTORY_CORRUPTION_PROBABILITY = 0.15, 0.01
MAX_HISTORY_DARKENING = 4  # intensity levels
LAST_FRAME_PROBABILITY = 0.06  # also stands for video with repeated frames
SINGLE_FRAME_PROBABILITY = 0.015
SINGLE_FRAME_RAIN_WEIGHT = 0.15  # the usual weight would darken texture when there is no neighbour

SMALL_OBJECT_SIZE = 9  # pixels; anything narrower has the size of a streak
# The extra weight of a squared error, and the range of contrast over which it rises from zero.
SMALL_OBJECT_WEIGHT, SMALL_OBJECT_CONTRAST = 25.0, (28, 55)
TRANSIENT_WEIGHT, TRANSIENT_CONTRAST = 3.0, (12, 40)


class StreamSampler:
    def __init__(self, batches: Iterator[Batch], batch_size: int, device: torch.device) -> None:
        """`batches` yields the new clips of one step: rainy, clean and their motion."""
        self._groups = cycle(
            [_StreamGroup(batches, batch_size, device) for _ in range(GROUP_COUNT)]
        )

    def run_step(self, network: Network) -> tuple[Sample, Prediction]:
        return next(self._groups).run_step(network)


class _StreamGroup:
    """The streams of one batch."""

    def __init__(self, batches: Iterator[Batch], stream_count: int, device: torch.device) -> None:
        self._batches, self._device = batches, device
        initial = [next(batches)]
        while len(initial) * len(initial[0][0]) < stream_count:
            initial.append(next(batches))
        self._rainy, self._clean, self._motions = (
            torch.cat(parts)[:stream_count].to(device) for parts in zip(*initial, strict=True)
        )
        self._stream_indices = torch.arange(stream_count, device=device)
        self._frame_indices = torch.ones_like(self._stream_indices)
        self._directions = torch.ones_like(self._stream_indices)
        self._is_new = torch.ones(stream_count, dtype=torch.bool, device=device)
        _, _, height, width, _ = self._rainy.shape
        self._history = torch.zeros(stream_count, 1, height, width, device=device)
        identity = torch.eye(2, 3, device=device)[None]
        self._grid = functional.affine_grid(identity, [1, 1, height, width], align_corners=False)
        self._grid_units_per_pixel = 2 / torch.tensor([width, height], device=device)
        self._luma_weights = torch.tensor([0.299, 0.587, 0.114], device=device)

    def run_step(self, network: Network) -> tuple[Sample, Prediction]:
        """Run `network` on the current frame of every stream, and advance the streams."""
        with torch.autocast(self._device.type, enabled=False):
            sample = self._build_sample()
        prediction = network(*sample.inputs.values())
        with torch.autocast(self._device.type, enabled=False):
            result = (sample.rainy + prediction.residual.detach() + 1) * LEVELS_PER_UNIT
            self._history = self._to_luma(result.round().clamp(0, 255).permute(0, 2, 3, 1))[:, None]
        self._advance_streams()
        return sample, prediction

    def _advance_streams(self) -> None:
        next_indices = self._frame_indices + self._directions
        is_at_end = (next_indices < 1) | (next_indices > self._rainy.shape[1] - 2)
        self._directions = torch.where(is_at_end, -self._directions, self._directions)
        self._frame_indices = self._frame_indices + self._directions

        clips = next(self._batches)
        replaced = torch.rand(len(self._rainy), device=self._device).argsort()[: len(clips[0])]
        for stored, new in zip((self._rainy, self._clean, self._motions), clips, strict=True):
            stored.index_copy_(0, replaced, new.to(self._device, non_blocking=True))
        self._is_new = torch.zeros_like(self._is_new).index_fill_(0, replaced, True)
        self._frame_indices.index_fill_(0, replaced, 1)
        self._directions.index_fill_(0, replaced, 1)

    def _build_sample(self) -> Sample:
        offsets = torch.arange(-1, 2, device=self._device) * self._directions[:, None]
        window = self._frame_indices[:, None] + offsets
        rainy_frames, clean_frames = (
            self._select_frames(clips, window) for clips in (self._rainy, self._clean)
        )
        # N x 3 x H x W: the previous, the current and the next frame.
        rainy, clean = self._to_luma(rainy_frames), self._to_luma(clean_frames)
        current, clean_current = rainy[:, 1:2], clean[:, 1:2]
        opened = _open_luma(clean_current)
        history = self._sample_history(rainy[:, :1], clean[:, :1], opened)

        motions = self._select_frames(self._motions, window[:, 1:2])[:, 0].float()
        is_reversed = (self._directions < 0).view(-1, 1, 1, 1, 1)
        backward, forward = torch.where(is_reversed, motions.flip(3), motions).unbind(3)
        earlier, later = [rainy[:, :1], clean[:, :1], history], [rainy[:, 2:], clean[:, 2:]]
        previous, clean_previous, history = self._align_images(earlier, backward, current)
        next_frame, clean_next = self._align_images(later, forward, current)

        uniform = self._sample_uniform(3)
        is_first = self._is_new.view(-1, 1, 1, 1) & (uniform[0] < FIRST_FRAME_PROBABILITY)
        is_last = ~is_first & (uniform[1] < LAST_FRAME_PROBABILITY)
        is_single = uniform[2] < SINGLE_FRAME_PROBABILITY
        lacks_previous = is_single | is_first | (backward[:, :1, :1, 2:] > 0)
        lacks_next = is_single | is_last | (forward[:, :1, :1, 2:] > 0)
        neighbours = (history, lacks_previous), (previous, lacks_previous), (next_frame, lacks_next)
        differences = [
            (current - image + ZERO_DIFFERENCE).clamp(0, 255).masked_fill(is_missing, MISSING)[:, 0]
            for image, is_missing in neighbours
        ]
        changes = torch.stack([*differences, differences[0].minimum(differences[2])], dim=3)

        weights = _compute_pixel_weights(clean_current, opened, clean_previous, clean_next)
        single_weights = torch.where(current <= clean_current, 1, SINGLE_FRAME_RAIN_WEIGHT)
        return Sample(
            {FRAME: from_bytes(rainy_frames[:, 1]), CHANGES: from_bytes(changes)},
            from_bytes(clean_frames[:, 1]),
            torch.where(lacks_previous & lacks_next, single_weights, weights),
        )

    def _sample_history(
        self, previous_rainy: Tensor, previous_clean: Tensor, opened: Tensor
    ) -> Tensor:
        """Return the previous results. For a new clip, it is the clean frame with some rain.

        A corrupted history loses the small objects that are missing from `opened`.
        """
        uniform, is_new = self._sample_uniform(5), self._is_new.view(-1, 1, 1, 1)
        rain_fraction = torch.where(uniform[0] < RAIN_ONSET_PROBABILITY, 1, uniform[1] ** 1.5)
        initial = previous_clean.lerp(previous_rainy, rain_fraction)
        history = torch.where(is_new, initial, self._history)
        corrupted = history.lerp(history.minimum(opened), uniform[2])
        corrupted -= MAX_HISTORY_DARKENING * uniform[3]
        probability = torch.where(
            is_new, NEW_HISTORY_CORRUPTION_PROBABILITY, HISTORY_CORRUPTION_PROBABILITY
        )
        return torch.where(uniform[4] < probability, corrupted.clamp(min=0), history)

    def _sample_uniform(self, count: int) -> Tensor:
        return torch.rand(count, len(self._rainy), 1, 1, 1, device=self._device)

    def _select_frames(self, clips: Tensor, frame_indices: Tensor) -> Tensor:
        rows = self._stream_indices[:, None] * clips.shape[1] + frame_indices
        return clips.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def _to_luma(self, images: Tensor) -> Tensor:
        red, green, blue = (images.float() * self._luma_weights).unbind(-1)
        return (red + green + blue).round()

    def _align_images(
        self, images: list[Tensor], motion: Tensor, current: Tensor
    ) -> tuple[Tensor, ...]:
        """Warp `images` on to `current` as `Aligner` does. The first shows which pixels move."""
        unwarped = torch.cat(images, dim=1)
        flow = (motion[..., :2] * self._grid_units_per_pixel).permute(0, 3, 1, 2).contiguous()
        flow = functional.interpolate(flow, current.shape[2:], mode="bilinear")
        grid = self._grid + flow.permute(0, 2, 3, 1)
        warped = functional.grid_sample(unwarped, grid, "bilinear", "border", False).round()
        excess = (current - warped[:, :1]).abs() - STATIC_RATIO * (current - images[0]).abs()
        padding = STATIC_WINDOW[0] // 2
        excess = functional.avg_pool2d(
            _move_batch_to_channels(excess.clamp(-128, 127)), STATIC_WINDOW, 1, padding
        )
        is_static = excess.transpose(0, 1).contiguous() > STATIC_MARGIN + 0.5
        return torch.where(is_static, unwarped, warped).unsqueeze(2).unbind(1)


def _compute_pixel_weights(
    current: Tensor, opened: Tensor, previous: Tensor, next_frame: Tensor
) -> Tensor:
    """Weight the parts of the scene that look like rain, given the aligned clean frames' luma.

    Those are small bright objects that move or appear, such as distant people, and anything that is
    brighter than both neighbours, such as a white vehicle at a low frame rate.
    """
    small_object = (current - previous.minimum(next_frame)).minimum(current - opened)
    transient = current - previous.maximum(next_frame)
    return (
        1
        + SMALL_OBJECT_WEIGHT * _apply_ramp(small_object, *SMALL_OBJECT_CONTRAST)
        + TRANSIENT_WEIGHT * _apply_ramp(transient, *TRANSIENT_CONTRAST)
    )


def _apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)


def _open_luma(luma: Tensor) -> Tensor:
    """Apply a morphological opening of SMALL_OBJECT_SIZE to N x 1 x H x W images."""
    images = _move_batch_to_channels(luma)
    size, radius = SMALL_OBJECT_SIZE, SMALL_OBJECT_SIZE // 2
    for _ in ("erosion", "dilation"):
        images = functional.max_pool2d(-images, (size, 1), 1, (radius, 0))
        images = functional.max_pool2d(images, (1, size), 1, (0, radius))
    return images.transpose(0, 1).contiguous()


def _move_batch_to_channels(images: Tensor) -> Tensor:
    """Return N x 1 x H x W as 1 x N x H x W: on a CPU, pooling is vectorized across channels."""
    return images.transpose(0, 1).contiguous(memory_format=torch.channels_last)
