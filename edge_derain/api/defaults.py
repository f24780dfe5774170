"""The defaults and choices that the functions share with the commands' help.

This module must not import NumPy or PyTorch, so that `--help` starts quickly.
"""

from edge_derain.checkpoints.shipped import DEFAULT_MODEL

DEFAULT_MODELS = DEFAULT_MODEL, "video"
"""The models of a default bundle: one image model and one video model."""
DEFAULT_ARCHITECTURE = "umffnet-t"
DEFAULT_TRAINING_MINUTES = 30
DEFAULT_QUANTIZATION_MINUTES = 5

RECIPES = "fast", "paper"
RAIN_TYPES = "streaks", "drops", "both"
DEVICES = "cpu", "cuda"
