import pytest
import torch
from torch.nn import functional

from edge_derain.training.soap import Soap

STEP_COUNT = 1000


def compute_final_error(make_optimizer, inputs):
    """Fit one convolution to the outputs of another, on highly correlated input channels."""
    torch.manual_seed(0)
    features = torch.randn(4, 1, 12, 12) + 0.05 * torch.randn(4, inputs, 12, 12)
    target = functional.conv2d(features, 0.1 * torch.randn(4, inputs, 3, 3))
    weight = torch.zeros(4, inputs, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    optimizer = make_optimizer([weight])
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / STEP_COUNT)
        optimizer.zero_grad()
        error = functional.mse_loss(functional.conv2d(features, weight), target)
        error.backward()
        optimizer.step()
    return error.item()


@pytest.mark.parametrize("inputs", [3, 16], ids=["joint basis", "separate bases"])
def test_soap_converges_faster_than_adam_on_correlated_channels(inputs):
    soap = compute_final_error(lambda weights: Soap(weights, lr=0, weight_decay=0), inputs)
    adam = compute_final_error(lambda weights: torch.optim.Adam(weights, betas=(0.9, 0.99)), inputs)
    assert soap < adam / 3


def test_soap_leaves_filter_with_zero_gradient_unchanged():
    weight = torch.ones(4, 16, 3, 3, requires_grad=True)
    optimizer = Soap([weight], lr=0.1, weight_decay=0)
    for _ in range(5):
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
    assert (weight == 1).all()
