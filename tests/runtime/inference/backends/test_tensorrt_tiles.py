"""A fixed-size FP32 network, against the TensorRT fakes."""

import numpy as np
import pytest
from helpers.fake_tensorrt import VERSIONS

from edge_derain import Derainer


@pytest.mark.parametrize("version", VERSIONS)
def test_tensorrt_fixed_size_model_uses_one_engine_for_all_frames(
    install_tensorrt, export_bundle, udr_model, frame, version
):
    bundle, wide = export_bundle("jetson", udr_model, evaluate=False), np.tile(frame, (1, 6, 1))
    tensorrt, derainer = install_tensorrt(version), Derainer(bundle)
    derainer(frame)
    expected = Derainer(bundle, "onnxruntime")(wide, always_on=True).image
    assert np.abs(derainer(wide, always_on=True).image - expected.astype(int)).mean() < 0.05
    assert tensorrt.built_shapes == [(1, 256, 256, 3)]
