"""The probability distributions in which the generators' parameters are specified."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Uniform:
    """A uniform distribution between `low` and `high`."""

    low: float
    high: float

    def sample(self, rng: np.random.Generator) -> float:
        return float(self.sample_many(rng, 1)[0])

    def sample_many(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        return rng.uniform(self.low, self.high, count)


class LogUniform(Uniform):
    """A log-uniform distribution between positive bounds, for sizes and densities."""

    def sample_many(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        return np.exp(rng.uniform(math.log(self.low), math.log(self.high), count))


def sample_bernoulli(rng: np.random.Generator, probability: float) -> bool:
    return rng.random() < probability


def sample_categorical[Option](rng: np.random.Generator, weights: Mapping[Option, float]) -> Option:
    """Return a key of `weights`, with probability proportional to its value."""
    bounds = np.cumsum(list(weights.values()))
    return list(weights)[int(np.searchsorted(bounds, rng.random() * bounds[-1]))]
