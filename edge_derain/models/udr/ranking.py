"""UDR-S2Former's uncertainty-driven rankings. No gradient passes through either."""

import torch
from torch import Tensor

TOP_PERCENT = 80
# The weights of values outside the top TOP_PERCENT. The others have weight 1.
SAMPLING_WEIGHT, LOCAL_WEIGHT = 0.6, 1.2
BISECTION_STEP_COUNT = 24  # the significand bits of a float32


@torch.no_grad()
def compute_constraint_matrix(uncertainty: Tensor) -> Tensor:
    """Return 1 for the most uncertain 80% of each map in N x C x H x W, and 0.6 elsewhere.

    TensorRT's top-k is limited to k = 3840, far below 20% of a tile. The threshold is therefore
    found by bisection, which needs only comparisons and sums. Values equal to it get 1.
    """
    values, axes = uncertainty.float(), (2, 3)
    top_count = values.shape[2] * values.shape[3] * TOP_PERCENT // 100
    threshold = values.amin(axes, keepdim=True)
    step = values.amax(axes, keepdim=True) - threshold
    for _ in range(BISECTION_STEP_COUNT):
        step = step / 2
        candidate = threshold + step
        count = (values >= candidate).float().sum(axes, keepdim=True)
        threshold = torch.where(count >= top_count, candidate, threshold)
    return torch.where(values >= threshold, 1.0, SAMPLING_WEIGHT)


@torch.no_grad()
def compute_correlation_weights(uncertainty: Tensor) -> Tensor:
    """Return a weight for each pair of slots in a window, given ... x slots x C features.

    In each row of the Gram matrix, the largest 80% get 1 and the others 1.2.
    """
    with torch.autocast(uncertainty.device.type, enabled=False):  # FP16 would cause ties
        gram = uncertainty.float() @ uncertainty.float().transpose(-1, -2)
    slot_count = int(gram.shape[-1])
    bottom_count = slot_count - slot_count * TOP_PERCENT // 100
    threshold = gram.topk(bottom_count + 1, largest=False).values[..., bottom_count:]
    return torch.where(gram < threshold, LOCAL_WEIGHT, 1.0)
