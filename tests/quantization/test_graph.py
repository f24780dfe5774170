from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch import nn

from edge_derain.checkpoints.checkpoint import Checkpoint
from edge_derain.checkpoints.networks import build_float_network
from edge_derain.checkpoints.shipped import find_model
from edge_derain.models.architectures import ARCHITECTURES
from edge_derain.models.inference import make_predictor
from edge_derain.models.layers import make_conv
from edge_derain.models.prediction import Prediction
from edge_derain.quantization.bias_correction import correct_bias
from edge_derain.quantization.graph import MAX_QUANTIZED_WEIGHT, Op
from edge_derain.quantization.lowering import lower_network
from edge_derain.quantization.ranges import (
    calibrate_activation_ranges,
    clamp_residual_if_non_positive,
    with_residual_offset,
)
from edge_derain.quantization.simulation import FakeQuantizedNetwork
from edge_derain.runtime.errors import DerainError

SMALL_BATCH_OPTIONS = "--crop", 48, "--batch", 4


def predict_frame(network, frame):
    return make_predictor(network, ARCHITECTURES["realtime"])({"frame": frame})


class TwoLayers(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.residual, self.codes = hidden, make_conv(8, 3, 3), make_conv(8, 2, 3)

    def forward(self, image):
        features = self.hidden(image)
        return Prediction(self.residual(features), self.codes(features))


@pytest.mark.parametrize("name", ["umffnet-t", "balanced", "realtime", "video"])
def test_lowering_preserves_network_outputs(name):
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    network, inputs = (
        architecture.build().eval(),
        [torch.randn(2, n, 16, 24) for n in architecture.inputs.values()],
    )
    graph = with_residual_offset(lower_network(network, architecture.inputs), 90)
    assert {name: node.channels for name, node in graph.inputs.items()} == architecture.inputs
    for actual, expected in zip(
        FakeQuantizedNetwork(graph)(*inputs)[:2], network(*inputs)[:2], strict=True
    ):
        assert (actual - expected).abs().max() < 1e-3 * expected.std()


def test_lowering_rejects_unnamed_input():
    with pytest.raises(DerainError, match="takes 2 inputs"):
        lower_network(ARCHITECTURES["video"].build())


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.Sequential(make_conv(3, 8, 3), nn.GELU())]
)
def test_lowering_rejects_layer_without_int8_form(layer):
    with pytest.raises(DerainError, match="no INT8 form"):
        lower_network(TwoLayers(layer))


@given(strategies.integers(0, 1000), strategies.floats(-3, 2), strategies.booleans())
def test_quantization_gives_integer_codes_and_is_idempotent(seed, log_gain, dead_filter):
    torch.manual_seed(seed)
    network, image = TwoLayers(make_conv(3, 8, 3)), torch.rand(1, 3, 8, 8) * 2 - 1
    network.hidden.weight.data *= 10**log_gain
    network.hidden.weight.data[0] *= not dead_filter
    exact = calibrate_activation_ranges(lower_network(network), [[image]])
    graph = FakeQuantizedNetwork(exact).to_graph()
    requantized = FakeQuantizedNetwork(graph).to_graph()

    for node in (node for node in graph.nodes if node.op is Op.CONV):
        assert np.abs(node.weight).max() == MAX_QUANTIZED_WEIGHT
        error = np.abs(node.dequantize_weight() - exact[node.name].weight).max(axis=(1, 2, 3))
        assert np.all(error <= 0.501 * node.weight_scale)
        np.testing.assert_allclose(
            graph.quantize_bias(node) * graph.compute_bias_scale(node), node.bias, 1e-5
        )
        np.testing.assert_array_equal(requantized[node.name].weight, node.weight)
    for node, values in list(FakeQuantizedNetwork(graph).iter_activations(image))[1:]:
        codes = values.detach() / node.scale
        assert (codes - codes.round()).abs().max() < 1e-3
        assert codes.min() > -128.5 and codes.max() < 127.5


@pytest.mark.usefixtures("skip_training_preservation")
def test_quantize_trains_weights_and_scales_and_keeps_both_outputs(
    cli, pairs_directory, rainy_pairs, tmp_path
):
    def run_quantize(steps):
        output_path = tmp_path / f"{steps}.safetensors"
        outcome = cli(
            "quantize",
            "realtime",
            "--data",
            pairs_directory,
            "--steps",
            steps,
            *SMALL_BATCH_OPTIONS,
            "--out",
            output_path,
        )
        assert outcome.status == 0
        return Checkpoint.load(output_path)

    original = Checkpoint.load(find_model("realtime"))
    start, trained = run_quantize(1), run_quantize(12)
    np.testing.assert_equal(trained.weights, original.weights)
    before, after = start.quantized["stem_0"], trained.quantized["stem_0"]
    assert before.scale != after.scale and not np.array_equal(before.weight, after.weight)

    rainy = rainy_pairs[-1][0]
    image, codes = predict_frame(FakeQuantizedNetwork(trained.quantized), rainy)
    float_image, float_codes = predict_frame(build_float_network(original), rainy)
    assert np.abs(image - float_image.astype(int)).mean() < 1
    assert np.corrcoef(codes[..., 0].ravel(), float_codes[..., 0].ravel())[0, 1] > 0.95


@pytest.mark.usefixtures("skip_training_preservation")
def test_quantize_distils_float_model_regardless_of_targets(cli, rainy_pairs, tmp_path):
    for subdirectory in ("rain", "clean"):  # the targets contain all streaks
        (tmp_path / subdirectory).mkdir()
        for index, (rainy, _) in enumerate(rainy_pairs):
            cv2.imwrite(str(tmp_path / subdirectory / f"{index}.png"), rainy[..., ::-1])
    output_path = tmp_path / "int8.safetensors"
    options = "--data", tmp_path, "--steps", 40, *SMALL_BATCH_OPTIONS
    assert cli("quantize", "realtime", *options, "--out", output_path).status == 0

    def compute_removed_rain(network):
        return sum((r.astype(int) - predict_frame(network, r)[0]).sum() for r, _ in rainy_pairs)

    checkpoint = Checkpoint.load(output_path)
    assert checkpoint.provenance[-1]["imitates_float"]
    removed_in_float = compute_removed_rain(build_float_network(checkpoint))
    assert compute_removed_rain(FakeQuantizedNetwork(checkpoint.quantized)) == pytest.approx(
        removed_in_float, rel=0.1
    )


def test_quantize_never_overwrites_a_file(cli, pairs_directory, tmp_path):
    (tmp_path / "mine").write_text("precious")
    outcome = cli("quantize", "realtime", "--data", pairs_directory, "--out", tmp_path / "mine")
    assert outcome.status == 2 and (tmp_path / "mine").read_text() == "precious"


@pytest.mark.parametrize("name", ["umffnet-t", "realtime"])
def test_bias_correction_removes_shift_of_each_output_filter(name):
    torch.manual_seed(0)
    dry = torch.linspace(-0.5, 0.5, 32).expand(1, 3, 32, 32)
    graph = FakeQuantizedNetwork(
        calibrate_activation_ranges(lower_network(ARCHITECTURES[name].build()), [[dry]])
    ).to_graph()
    output_conv = graph.get_scale_source(graph[graph.residual])
    levels = np.linspace(-3, 3, output_conv.channels, dtype=np.float32)
    shifted = graph.with_node(replace(output_conv, bias=output_conv.bias + levels / 128))
    assert FakeQuantizedNetwork(shifted)(dry).residual.ne(0).float().mean() > 0.6
    assert (
        FakeQuantizedNetwork(correct_bias(shifted, [([dry], dry - dry)]))(dry)
        .residual.ne(0)
        .float()
        .mean()
        < 0.2
    )


@pytest.mark.parametrize(("darkest_rain", "may_brighten"), [(0.0, False), (-0.1, True)])
def test_residual_range_includes_positive_values_only_if_targets_do(darkest_rain, may_brighten):
    torch.manual_seed(0)
    clean = torch.rand(1, 3, 16, 16) - 0.5
    rainy = clean + torch.linspace(darkest_rain, 0.4, 16)
    graph = calibrate_activation_ranges(lower_network(TwoLayers(make_conv(3, 8, 3))), [[rainy]])
    residual = FakeQuantizedNetwork(clamp_residual_if_non_positive(graph, [clean - rainy]))(
        rainy
    ).residual
    assert residual.min() < 0 and (residual.max() > 0) == may_brighten
