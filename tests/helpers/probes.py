"""A small probe, for exports whose calibration verdict is not under test."""

from unittest import mock

from edge_derain.bundling import probe_pairs
from edge_derain.bundling.probe_pairs import _load_recipe

SMALL_CLIP_COUNT = 2


def use_small_probe():
    """Return a context manager in which `export` writes probes of SMALL_CLIP_COUNT clips."""
    recipe = _load_recipe()
    for kind, size in recipe.sizes.items():
        recipe.sizes[kind] = size.model_copy(update={"clips": SMALL_CLIP_COUNT})
    return mock.patch.object(probe_pairs, "_load_recipe", lambda: recipe)


def use_default_probe():
    """Return a context manager that suspends an enclosing `use_small_probe`."""
    return mock.patch.object(probe_pairs, "_load_recipe", _load_recipe)
