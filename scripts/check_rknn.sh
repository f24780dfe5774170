#!/usr/bin/env bash
# Compiles the npu-int8 format for the RK3588, and compares Rockchip's simulator with ONNX Runtime.
# Needs micromamba. The toolkit's environment stays in RKNN_PYTHON. Arguments are model names.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=${RKNN_PYTHON:-$PWD/.venv/rknn}
[[ -x $prefix/bin/python ]] ||
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
        python=3.11 pip pytorch-cpu numpy=1.26
# The toolkit's own requirements would replace PyTorch's CPU build with gigabytes of CUDA.
pip=("$prefix/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts)
"${pip[@]}" --no-deps rknn-toolkit2==2.5.0
"${pip[@]}" 'numpy<2' onnx==1.17.0 'protobuf<=4.25.4' 'opencv-python-headless<4.12' \
    fast-histogram onnxruntime psutil ruamel.yaml scipy tqdm
PYTHONPATH=scripts .venv/bin/python scripts/vendor/measure_rknn.py "$prefix/bin/python" "$@"
