"""SOAP (Vyas et al., 2024) for convolutions: Adam in the eigenbasis of the gradients.

Neighbouring pixels and channels are so alike that a few directions hold most of a filter's
gradient, and plain Adam learns the others slowly.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

BETA1, BETA2 = 0.9, 0.99
BASIS_UPDATE_INTERVAL = 40
# Up to here taps and inputs share one basis. Beyond, one for each is far cheaper and no worse.
MAX_JOINT_BASIS_SIZE = 128
EPSILON = 1e-10


class Soap(torch.optim.Optimizer):
    def __init__(self, filters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(filters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    direction = self._compute_direction(
                        self.state[weight], _as_three_axes(weight.grad)
                    )
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    channels_last = weight.permute(0, 2, 3, 1)
                    channels_last.sub_(direction.view(channels_last.shape), alpha=group["lr"])

    @staticmethod
    def _compute_direction(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
        if not state:
            state["step"] = torch.tensor(0.0)
            state["mean"], state["power"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
            for axis, size in enumerate(gradient.shape):
                state[f"covariance{axis}"] = gradient.new_zeros(size, size)
                state[f"basis{axis}"] = torch.eye(size, device=gradient.device)
        step = int(state["step"].add_(1))
        bases = [state[f"basis{axis}"] for axis in range(3)]
        covariances = [state[f"covariance{axis}"] for axis in range(3)]

        rotated = _rotate_axes(gradient, bases)
        mean = state["mean"].lerp_(rotated, 1 - BETA1)
        exp_avg_sq = state["power"].mul_(BETA2).addcmul_(rotated, rotated, value=1 - BETA2)
        bias_correction = (1 - BETA2**step) ** 0.5 / (1 - BETA1**step)
        inverses = [basis.T for basis in bases]
        direction = _rotate_axes(mean / exp_avg_sq.sqrt().add_(EPSILON), inverses).mul_(
            bias_correction
        )

        is_early = step < BASIS_UPDATE_INTERVAL
        if is_early or step % 2 == 0:  # they change slowly, and cost as much as a rotation
            for axis, covariance in enumerate(covariances):
                rows = gradient.movedim(axis, 0).flatten(1)
                covariance.addmm_(rows, rows.T, beta=BETA2, alpha=1 - BETA2)
        if step % BASIS_UPDATE_INTERVAL == 0 or (is_early and step.bit_count() == 1):
            # Eigenvectors come sorted, so each entry of `exp_avg_sq` stays with a like direction.
            unrotated = _rotate_axes(mean, inverses)
            for basis, covariance in zip(bases, covariances, strict=True):
                basis.copy_(torch.linalg.eigh(covariance.double()).eigenvectors)
            mean.copy_(_rotate_axes(unrotated, bases))
            # Where a direction did change, its old power must not allow a step above the rate.
            exp_avg_sq.clamp_(min=(mean * bias_correction).square())
        return direction


def _as_three_axes(filters: Tensor) -> Tensor:
    """Outputs, taps and inputs. Channels-last filters need no copy."""
    outputs, inputs, rows, columns = filters.shape
    taps = 1 if inputs * rows * columns <= MAX_JOINT_BASIS_SIZE else rows * columns
    return filters.permute(0, 2, 3, 1).reshape(outputs, taps, -1).contiguous()


def _rotate_axes(values: Tensor, bases: Sequence[Tensor]) -> Tensor:
    outputs, taps, inputs = bases
    rotated = values @ inputs
    if len(taps) > 1:  # a batch of 1 x 1 products is slow
        rotated = taps.T @ rotated
    return (outputs.T @ rotated.flatten(1)).view(values.shape)
