#!/usr/bin/env bash
# Creates .venv with the tested versions of everything. Does nothing if that is already done.
set -euo pipefail
cd "$(dirname "$0")/.."

expected_checksum=$(cat constraints.txt pyproject.toml | cksum)
if [[ $(cat .venv/installed 2>/dev/null) != "$expected_checksum" ]]; then
    python=$(scripts/find_python.sh)
    "$python" -m venv .venv
    pip=(.venv/bin/python -m pip)
    # PyPI's PyTorch for Linux brings gigabytes of CUDA. A configured index-url is respected.
    if [[ $OSTYPE == linux* && ! $(command -v nvidia-smi) && $("${pip[@]}" config list) != *index-url* ]]; then
        "${pip[@]}" install --quiet --constraint constraints.txt --no-deps torch \
            --index-url https://download.pytorch.org/whl/cpu ||
            echo "PyTorch's CPU build is unreachable. Installing the default build." >&2
    fi
    # Most of PyTorch's modules are never imported, and Python compiles the others on first use.
    "${pip[@]}" install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
    echo "$expected_checksum" >.venv/installed
fi
