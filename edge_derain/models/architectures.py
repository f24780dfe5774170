"""The architecture registry. Checkpoints refer to entries by name, so their layers are fixed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from edge_derain.models.student import Level, Student
from edge_derain.models.udr.blocks import make_residual_unit
from edge_derain.models.udr.s2former import Scale, UDRS2Former
from edge_derain.models.umffnet import UMFFNet
from edge_derain.models.video_network import VideoNetwork
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.inference.bundle import FRAME, IMAGE, VIDEO, Model
from edge_derain.runtime.inference.temporal.changes import CHANGES, CHANGES_CHANNEL_COUNT

IMAGE_INPUTS = {FRAME: 3}
DISTILLATION_HINT = (
    "Distil it into a model that runs in INT8 everywhere: "
    "`edge-derain train --model balanced --teacher MODEL ...`."
)


@dataclass(frozen=True)
class Architecture:
    network: Callable[[], nn.Module]
    size_multiple: int
    """The input height and width must be multiples of this."""
    tile_margin: int
    """The width in pixels of the tile border whose output is invalid for lack of context."""
    learning_rate: float
    """The peak learning rate at which the default recipe converges fastest from random weights."""
    crop: int = 64
    """The training crop size. Below its receptive field, a network overfits to the padding."""
    fixed_side: int | None = None
    """The side of the only, square input size, if it has one. Frames are then tiled."""
    quantizable: bool = True
    """Whether the quantized graph can express it. If not, it is traced to float ONNX."""
    kind: str = IMAGE
    """The model kind. A "video" model also takes differences to the neighbouring frames."""
    inputs: Mapping[str, int] = field(default_factory=IMAGE_INPUTS.copy)
    """The channel count of each argument of `forward`, in order."""
    paper_recipe: str = "paper"

    def build(self) -> nn.Module:
        return to_channels_last(self.network())

    def describe(
        self, name: str = "", architecture: str = "", provenance: Iterable[dict[str, Any]] = ()
    ) -> Model:
        """Return the runtime's `Model` description for this architecture."""
        sizes = self.size_multiple, self.tile_margin
        return Model(
            name, architecture, *sizes, [*provenance], self.fixed_side, self.kind, {**self.inputs}
        )


_BALANCED = partial(Student, Level(64, 1, 1), Level(64, 2, 2), Level(96, 1, attention=True))
_REALTIME = partial(Student, Level(32, 1, 1), Level(64, 0, 1), Level(64, 1, attention=True))
_UDR_SCALES = Scale(16, 4, 3, 6), Scale(32, 6, 6, 6), Scale(64, 7, 7, 6), Scale(128, 8, 8, 6)
_UDR = partial(UDRS2Former, _UDR_SCALES, latent_width=256, latent_blocks=8)
# On a CPU the paper's depthwise encoder blocks take longer than dense ones, and learn far slower.
_SMALL_UDR_SCALES = (
    Scale(32, 1, 0, 1, make_residual_unit),
    Scale(32, 1, 2, 0, make_residual_unit),
    Scale(48, 2, 2, 0, make_residual_unit),
)
_SMALL_UDR = partial(UDRS2Former, _SMALL_UDR_SCALES, latent_width=64, latent_blocks=1, stride=2)
_make_udr_architecture = partial(
    Architecture,
    size_multiple=64,
    tile_margin=24,
    fixed_side=256,
    quantizable=False,
    paper_recipe="udr-paper",
)

ARCHITECTURES = {
    "umffnet-t": Architecture(partial(UMFFNet, depth=1), 4, 32, 1.5e-3),
    "umffnet-b": Architecture(partial(UMFFNet, depth=10), 4, 64, 5e-4, crop=128),
    "umffnet-l": Architecture(partial(UMFFNet, depth=20), 4, 64, 5e-4, crop=128),
    "balanced": Architecture(_BALANCED, 8, 48, 2e-3, crop=96),
    "realtime": Architecture(_REALTIME, 8, 48, 2.5e-3, crop=96),
    "video": Architecture(
        VideoNetwork,
        8,
        48,
        2.2e-3,
        crop=64,
        kind=VIDEO,
        inputs={FRAME: 3, CHANGES: CHANGES_CHANNEL_COUNT},
    ),
    "udr-s2former": _make_udr_architecture(_UDR, learning_rate=5e-4, crop=128),
    "udr-s2former-small": _make_udr_architecture(_SMALL_UDR, learning_rate=3e-3, crop=128),
}
_FORMAT_1_ARCHITECTURES = {
    "balanced-1": Architecture(
        partial(Student, Level(32, 3, 3), Level(64, 7)), 4, 32, 2e-3, crop=128
    ),
    "realtime-1": Architecture(partial(Student, Level(32, 1, 1), Level(64, 2)), 4, 32, 3e-3),
}


def get_architecture(name: str) -> Architecture:
    if architecture := ARCHITECTURES.get(name) or _FORMAT_1_ARCHITECTURES.get(name):
        return architecture
    raise DerainError(f"Unknown architecture {name!r}. Choose from {', '.join(ARCHITECTURES)}.")


def to_channels_last(network: nn.Module) -> nn.Module:
    """Convert to the memory format in which oneDNN and cuDNN convolve without reordering."""
    return network.to(memory_format=torch.channels_last)
