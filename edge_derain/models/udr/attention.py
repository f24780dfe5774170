"""UDR-S2Former's three kinds of attention. Features are N x C x H x W throughout."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_derain.models.layers import init_near_zero, make_conv

WINDOW_SIZE = 8
HEAD_WIDTH = 16


def to_windows(features: Tensor, heads: int = 1) -> Tensor:
    """Reshape to N x heads x windows x slots x head channels. Windows and slots are row-major."""
    batch_size, channels, height, width = features.shape
    rows, columns, depth = height // WINDOW_SIZE, width // WINDOW_SIZE, channels // heads
    cells = features.permute(0, 2, 3, 1).reshape(
        batch_size, rows, WINDOW_SIZE, columns, WINDOW_SIZE, heads, depth
    )
    return cells.permute(0, 5, 1, 3, 2, 4, 6).reshape(batch_size, heads, -1, WINDOW_SIZE**2, depth)


def from_windows(windows: Tensor, height: int, width: int) -> Tensor:
    batch_size, heads = windows.shape[:2]
    cells = windows.reshape(
        batch_size, heads, height // WINDOW_SIZE, width // WINDOW_SIZE, WINDOW_SIZE, WINDOW_SIZE, -1
    )
    return (
        cells.permute(0, 2, 4, 3, 5, 1, 6)
        .reshape(batch_size, height, width, -1)
        .permute(0, 3, 1, 2)
    )


def _make_grid(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the (x, y) coordinates of each cell, in row-major order."""
    x, y = torch.meshgrid(*(torch.arange(n, device=device) for n in (columns, rows)), indexing="xy")
    return torch.stack([x, y], dim=-1).reshape(-1, 2)


class GlobalAttention(nn.Module):
    """Self-attention over all positions, plus a depthwise convolution for local context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Conv2d(width, 3 * width, 1, bias=False)
        self.project = init_near_zero(make_conv(width, width, 1))
        self.local = init_near_zero(make_conv(width, width, 3, groups=width))

    def forward(self, features: Tensor) -> Tensor:
        batch_size, _, height, width = features.shape
        pixels = self.qkv(features).permute(0, 2, 3, 1)
        tokens = pixels.reshape(batch_size, height * width, -1, HEAD_WIDTH).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*tokens.chunk(3, dim=1))
        attended = (
            attended.transpose(1, 2).reshape(batch_size, height, width, -1).permute(0, 3, 1, 2)
        )
        return self.project(attended) + self.local(features)


class WindowAttention(nn.Module):
    """Local reconstruction: self-attention in each window, with a weight for each logit."""

    offsets: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        self.query = make_conv(width, width, 1)
        self.key_and_value = make_conv(width, 2 * width, 1)
        """Each head's key and value are adjacent, so that one `grid_sample` call reads both."""
        self.project = init_near_zero(make_conv(width, width, 1))
        span = 2 * WINDOW_SIZE - 1
        self.positions = nn.Parameter(torch.empty(self.heads, span**2))
        nn.init.trunc_normal_(self.positions, std=0.02)
        slots = _make_grid(WINDOW_SIZE, WINDOW_SIZE, self.positions.device)
        offset_x, offset_y = (slots[:, None] - slots + WINDOW_SIZE - 1).unbind(-1)
        self.register_buffer("offsets", offset_y * span + offset_x, persistent=False)

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        """`weights` is N x 1 x windows x slots x slots."""
        return self.apply_attention(
            features, to_windows(self.key_and_value(features), self.heads), weights
        )

    def apply_attention(
        self, features: Tensor, sources: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        keys, values = sources.chunk(2, dim=-1)
        queries = to_windows(self.query(features), self.heads) * HEAD_WIDTH**-0.5
        logits = queries @ keys.transpose(-1, -2)
        if weights is not None:
            logits = logits * weights.to(logits.dtype)
        logits = logits + self.positions[:, self.offsets].unsqueeze(1).to(logits.dtype)
        return self.project(from_windows(logits.softmax(-1) @ values, *features.shape[2:]))


class SparseSamplingAttention(WindowAttention):
    """Each head samples its keys and values from a shifted and scaled window."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.shift = init_near_zero(make_conv(width, 2 * self.heads, 1))
        self.stretch = init_near_zero(make_conv(width, 2 * self.heads, 1))

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        """`weights` is the constraint matrix, which affects only the sampling coordinates."""
        batch_size, _, height, width = features.shape
        summary = functional.leaky_relu(functional.avg_pool2d(features * weights, WINDOW_SIZE))
        maps = self.key_and_value(features).reshape(batch_size * self.heads, -1, height, width)
        points = self._compute_sampling_grid(summary, int(height), int(width))
        sampled = functional.grid_sample(maps.float(), points, align_corners=True)
        sampled = sampled.reshape(batch_size, self.heads, 2 * HEAD_WIDTH, -1, WINDOW_SIZE**2)
        return self.apply_attention(features, sampled.permute(0, 1, 3, 4, 2))

    def _compute_sampling_grid(self, summary: Tensor, height: int, width: int) -> Tensor:
        """Return (N x heads) x windows x slots x 2 points in [-1, 1], in float32 for accuracy."""
        rows, columns, device = height // WINDOW_SIZE, width // WINDOW_SIZE, summary.device
        shift, stretch = (
            layer(summary).float().reshape(-1, 2, rows * columns, 1).permute(0, 2, 3, 1)
            for layer in (self.shift, self.stretch)
        )
        window_centre = (WINDOW_SIZE - 1) / 2
        centres = _make_grid(rows, columns, device)[:, None] * WINDOW_SIZE + window_centre
        pixels = centres + (1 + stretch) * (
            _make_grid(WINDOW_SIZE, WINDOW_SIZE, device) - window_centre
        )
        per_pixel = shift.new_tensor([2 / (width - 1), 2 / (height - 1)])
        return pixels * per_pixel - 1 + shift / shift.new_tensor([columns, rows])
