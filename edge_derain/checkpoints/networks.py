"""Conversion of weights between checkpoints and PyTorch networks."""

import numpy as np
import torch
from torch import nn

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.models.architectures import get_architecture


def build_float_network(checkpoint: Checkpoint) -> nn.Module:
    network = get_architecture(checkpoint.architecture).build()
    network.load_state_dict({name: torch.tensor(w) for name, w in checkpoint.weights.items()})
    return network.eval()


def extract_weights(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: value.cpu().half().numpy() for name, value in network.state_dict().items()}
