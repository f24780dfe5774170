"""A camera model that applies the same blur, noise and compression to both frames of a pair."""

from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike

from edge_derain.data.synthetic.distributions import (
    LogUniform,
    Uniform,
    sample_bernoulli,
    sample_categorical,
)

BLUR_SIGMA = Uniform(0.4, 1.1)
SHARPEN_SIGMA = Uniform(0.8, 1.6)
SHARPEN_AMOUNT = Uniform(0.3, 0.9)
NOISE_PROBABILITY = 0.3
NOISE_LEVELS = LogUniform(0.7, 5.0)
NIGHT_NOISE_LEVELS = LogUniform(1.0, 7.0)
NOISE_GRAIN = Uniform(1.0, 2.0)
COLOUR_NOISE_FRACTION = 0.4
COMPRESSION_PROBABILITY = 0.55
JPEG_QUALITY = Uniform(35, 95)
DEBLOCKING_PROBABILITY = 0.4
DEBLOCKING_SIGMA = 0.5
MID_GREY = 128


@dataclass(frozen=True)
class SimulatedCamera:
    """One random camera. The defaults record a scene unchanged."""

    blur_sigma: float = 0.0
    blur_weight: float = 0.0
    """1 blurs. A negative weight is an unsharp mask, which adds dark halos to streaks."""
    noise_levels: float = 0.0
    jpeg_quality: int | None = None
    deblocks: bool = False
    """Video codecs smooth their block edges and ringing; JPEG does not."""

    @classmethod
    def sample(cls, rng: np.random.Generator, *, night: bool) -> SimulatedCamera:
        sharp, soft = (0.0, 0.0), (BLUR_SIGMA.sample(rng), 1.0)
        sharpened = (SHARPEN_SIGMA.sample(rng), -SHARPEN_AMOUNT.sample(rng))
        blur_sigma, blur_weight = sample_categorical(rng, {sharp: 0.55, soft: 0.3, sharpened: 0.15})
        noisy = night or sample_bernoulli(rng, NOISE_PROBABILITY)
        compressed = sample_bernoulli(rng, COMPRESSION_PROBABILITY)
        return cls(
            blur_sigma=blur_sigma,
            blur_weight=blur_weight,
            noise_levels=(NIGHT_NOISE_LEVELS if night else NOISE_LEVELS).sample(rng) * noisy,
            jpeg_quality=round(JPEG_QUALITY.sample(rng)) if compressed else None,
            deblocks=sample_bernoulli(rng, DEBLOCKING_PROBABILITY),
        )

    def add_blur_and_noise(self, scene: MatLike, rng: np.random.Generator) -> MatLike:
        """Return the uint8 RGB `scene` with blur and sensor noise, before compression."""
        return self._add_noise(self.apply_blur(scene), rng)

    def record_change(self, change: MatLike) -> MatLike:
        """Blur and compress an int16 RGB `change`, to be added to the recorded scene.

        Compressing the changed scene would quantize the background's coefficients differently in
        every block that a streak touches, which no model can predict. Compressed separately,
        streaks still get ringing, fragmentation and chroma loss, but the background is unchanged.
        """
        change = self.apply_blur(change)
        if self.jpeg_quality is None:
            return change
        encodable = np.clip(change + MID_GREY, 0, 255).astype(np.uint8)
        return change - encodable + self.compress(encodable)

    def apply_blur(self, image: MatLike) -> MatLike:
        if not self.blur_weight:
            return image
        blurred = cv2.GaussianBlur(image, (5, 5), self.blur_sigma)
        return cv2.addWeighted(image, 1 - self.blur_weight, blurred, self.blur_weight, 0)

    def _add_noise(self, image: MatLike, rng: np.random.Generator) -> MatLike:
        if not self.noise_levels:
            return image
        height, width = image.shape[:2]
        # Demosaicing and denoising leave noise that is coarser than a pixel and mostly in luma.
        grain = NOISE_GRAIN.sample(rng)
        grey = rng.standard_normal((round(height / grain), round(width / grain)), np.float32)
        colour = rng.standard_normal((height // 4 + 1, width // 4 + 1, 3), np.float32)
        noise = cv2.cvtColor(cv2.resize(grey, (width, height)), cv2.COLOR_GRAY2RGB)
        noise = cv2.scaleAdd(cv2.resize(colour, (width, height)), COLOUR_NOISE_FRACTION, noise)
        return cv2.addWeighted(image, 1, noise, self.noise_levels, 0, dtype=cv2.CV_8U)

    def compress(self, image: MatLike) -> MatLike:
        if self.jpeg_quality is None:
            return image
        bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        _, encoded = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality))
        decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
        assert decoded is not None
        decoded = cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB)
        return cv2.GaussianBlur(decoded, (3, 3), DEBLOCKING_SIGMA) if self.deblocks else decoded
