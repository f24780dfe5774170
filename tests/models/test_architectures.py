from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from edge_derain.checkpoints.checkpoint import load_model
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.models import inference
from edge_derain.models.architectures import ARCHITECTURES, get_architecture
from edge_derain.models.prediction import from_bytes, to_bytes
from edge_derain.models.umffnet import ResidualAttentionBlock


@pytest.mark.parametrize(
    ("name", "published"), [("umffnet-t", 1.52e6), ("umffnet-b", 8.88e6), ("umffnet-l", 17.07e6)]
)
def test_umffnet_parameter_count_matches_paper(name, published):
    parameters = sum(p.numel() for p in ARCHITECTURES[name].build().parameters())
    assert parameters == pytest.approx(published, rel=0.03)


def test_umffnet_predicts_at_three_scales():
    prediction = ARCHITECTURES["umffnet-t"].build()(torch.zeros(2, 3, 16, 24))
    outputs = prediction.residual, *prediction.coarse_residuals, prediction.uncertainty
    assert [o.shape[1:] for o in outputs] == [(3, 16, 24), (3, 8, 12), (3, 4, 6), (2, 16, 24)]


@pytest.mark.parametrize("name", [*ARCHITECTURES, "balanced-1", "realtime-1"])
def test_untrained_network_is_near_identity_on_odd_sized_frame(name):
    torch.manual_seed(0)
    architecture = get_architecture(name)
    frame = np.random.default_rng(0).integers(256, size=(13, 7, 3), dtype=np.uint8)
    inputs = {"frame": frame, "changes": np.full((13, 7, 4), 128, np.uint8)}
    # Clear `fixed_side`, so that the frame is not padded to the export size.
    predict = inference.make_predictor(
        architecture.build().eval(), replace(architecture, fixed_side=None)
    )
    image, codes = predict(inputs)
    assert np.abs(image.astype(int) - frame).max() <= 3
    assert codes.shape == (13, 7, 2)


def test_residual_attention_block_mixes_batch_only_in_training():
    torch.manual_seed(0)
    block, batch = ResidualAttentionBlock(8), torch.randn(2, 8, 6, 6) + torch.randn(2, 8, 1, 1)
    assert not torch.allclose(block.train()(batch)[1:], block(batch[1:]), atol=1e-5)
    assert torch.allclose(block.eval()(batch)[1:], block(batch[1:]), atol=1e-5)


def test_to_bytes_inverts_from_bytes():
    levels = torch.arange(256, dtype=torch.uint8).reshape(1, 16, 16, 1)
    assert torch.equal(to_bytes(from_bytes(levels)), levels)


def test_predictor_tiles_large_frame(rainy_pairs, monkeypatch):
    frame, sizes = np.tile(rainy_pairs[0][0], (4, 4, 1)), []
    network = build_float_network(load_model("realtime"))
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0][0, 0].numel()))
    predict = inference.make_predictor(network, ARCHITECTURES["realtime"])
    whole, _ = predict({"frame": frame})
    monkeypatch.setattr(inference, "MAX_TILE_PIXELS", 150_000)
    tiled, _ = predict({"frame": frame})
    assert max(sizes[1:]) <= 150_000 < sizes[0] and cv2.PSNR(tiled, whole) > 50
