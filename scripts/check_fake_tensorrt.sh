#!/usr/bin/env bash
# Compares the tests' fake TensorRT API with the real module of JetPack 5.1, which imports without
# a GPU. Needs micromamba and downloads 2 GB, which stay in TENSORRT_PYTHON.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=${TENSORRT_PYTHON:-$PWD/.venv/tensorrt-8.5}
[[ -x $prefix/bin/python ]] ||
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge python=3.8 pip
# The wheel links to cuDNN 8, but does not constrain its version.
"$prefix/bin/python" -m pip install --quiet --no-compile tensorrt==8.5.2.2 'nvidia-cudnn-cu11<9'
"$prefix/bin/python" scripts/vendor/dump_tensorrt_api.py |
    PYTHONPATH=tests .venv/bin/python scripts/vendor/compare_tensorrt_api.py
