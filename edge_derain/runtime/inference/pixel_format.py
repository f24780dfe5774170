"""Validation of input frames, and conversion to the network's RGB and back."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.derained import Derained


@dataclass(frozen=True)
class PixelFormat:
    """The pixel layout of a frame: RGB, BGR or single-channel grey."""

    channels: tuple[int, ...]
    """The frame's shape after its height and width."""
    bgr: bool

    @classmethod
    def from_frame(cls, frame: object, bgr: bool) -> PixelFormat:
        """Return the format of `frame`, or raise if it is not a frame."""
        if not isinstance(frame, np.ndarray):
            found = type(frame).__name__
        elif (
            frame.dtype == np.uint8
            and frame.size
            and frame.ndim > 1
            and frame.shape[2:] in ((3,), (1,), ())
        ):
            return cls(frame.shape[2:], bgr)
        else:
            found = f"{frame.dtype} of shape {frame.shape}"
        raise DerainError(
            f"A frame must be a uint8 {'BGR' if bgr else 'RGB'} array of shape (H, W, 3) or a "
            f"grey one of shape (H, W), not {found}."
        )

    def to_rgb(self, frame: np.ndarray) -> np.ndarray:
        """Return `frame` as contiguous RGB, without a copy if it already is."""
        frame = np.ascontiguousarray(frame)
        if self.channels != (3,):
            return cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB)
        return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) if self.bgr else frame

    def convert_result(self, result: Derained) -> Derained:
        """Convert the image of `result` to this format, and return `result`."""
        if self.channels != (3,):
            grey = cv2.cvtColor(result.image, cv2.COLOR_RGB2GRAY)
            result.image = grey.reshape(*grey.shape, *self.channels)
        elif self.bgr:
            result.image = cv2.cvtColor(result.image, cv2.COLOR_RGB2BGR)
        return result
