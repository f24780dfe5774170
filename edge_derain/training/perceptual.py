"""The perceptual loss: the L1 distance between the first VGG feature maps of two images."""

import pickle
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from edge_derain.models.layers import make_conv
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import compute_sha256


class PerceptualLoss(nn.Module):
    """Loads ImageNet VGG-19 weights with torchvision's keys from a .pth or .safetensors file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.digest = compute_sha256(path.read_bytes())
        self.features = nn.Sequential(make_conv(3, 64, 3), nn.ReLU(), make_conv(64, 64, 3))
        try:
            # `weights_only` prevents the execution of code from the file.
            stored = torch.load(path, "cpu", weights_only=True)
            self.load_state_dict({name: stored[name] for name in self.state_dict()})
        except (
            EOFError,
            LookupError,
            RuntimeError,
            TypeError,
            pickle.UnpicklingError,
            safetensors.SafetensorError,
        ) as error:
            raise DerainError(
                f"{path} does not contain VGG weights named features.0 and features.2. Set `vgg` "
                "to torchvision's vgg19 file, or omit it."
            ) from error
        self.requires_grad_(False)

    def forward(self, image: Tensor, target: Tensor) -> Tensor:
        """Return the mean L1 distance after each convolution, for images in input units."""
        batch = (torch.stack([image, target]).flatten(0, 1) + 1) / 2
        first_features = self.features[0](batch)
        layers = first_features, self.features[1:](first_features)
        return torch.stack([nn.functional.l1_loss(*layer.chunk(2)) for layer in layers]).mean()
