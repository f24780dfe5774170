"""Compile model-npu-int8.onnx for the RK3588 with rknn-toolkit2. See docs/integration.md.

python build_rknn.py model-npu-int8.onnx model.rknn
"""

import sys

import onnx
from rknn.api import RKNN


def build_rknn(onnx_path: str, verbose: bool = False) -> RKNN:
    """Return the compiled model, whose inputs are the bytes of uint8 NHWC tensors."""
    inputs = onnx.load(onnx_path).graph.input
    offsets = [[128] * tensor.type.tensor_type.shape.dim[1].dim_value for tensor in inputs]
    rknn = RKNN(verbose=verbose)
    # Level 3 fuses layers, which omits roundings that the model was trained with.
    rknn.config(
        target_platform="rk3588", optimization_level=2, mean_values=offsets, std_values=offsets
    )
    # The toolkit takes the scales from the Q/DQ nodes, and must not calibrate its own.
    if rknn.load_onnx(onnx_path) or rknn.build(do_quantization=False):
        raise SystemExit(f"rknn-toolkit2 cannot compile {onnx_path}.")
    return rknn


if __name__ == "__main__":
    sys.exit(build_rknn(sys.argv[1]).export_rknn(sys.argv[2]))
