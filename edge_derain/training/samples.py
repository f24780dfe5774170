"""The inputs and the target of one training step, and their construction for an image model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from edge_derain.data.batches import Batch
from edge_derain.models.prediction import Prediction, from_bytes
from edge_derain.runtime.inference.bundle import FRAME


@dataclass(frozen=True)
class Sample:
    """One frame of every crop in a batch. All tensors are N x C x H x W, images in input units."""

    inputs: dict[str, Tensor]
    """The frame comes first."""
    clean: Tensor
    weights: Tensor | None = None
    """The weight of each pixel's squared error."""

    @property
    def rainy(self) -> Tensor:
        return self.inputs[FRAME]

    @property
    def residual(self) -> Tensor:
        """The ground truth of the network's residual."""
        return self.clean - self.rainy


Network = Callable[..., Prediction]


class Sampler(Protocol):
    def run_step(self, network: Network) -> tuple[Sample, Prediction]:
        """Build the next sample on the training device, and run `network` on it."""


class ImageSampler:
    def __init__(self, batches: Iterator[Batch], device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._batch = next(batches)  # fills the pools, which is not training time

    def run_step(self, network: Network) -> tuple[Sample, Prediction]:
        rainy, clean = (
            from_bytes(side.to(self._device, non_blocking=True)) for side in self._batch
        )
        self._batch = next(self._batches)
        return Sample({FRAME: rainy}, clean), network(rainy)
