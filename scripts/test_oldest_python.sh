#!/usr/bin/env bash
# Runs the runner's tests against run.pyz on Python 3.8, which gets PyAV 12.3 and Pillow 10.
# Needs micromamba. Arguments go to pytest, and replace the default test directories.
set -euo pipefail
cd "$(dirname "$0")/.."

oldest=${OLDEST_PYTHON:-$PWD/.venv/python3.8}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(($#)) || set -- tests/runtime/media tests/runtime/pipeline

.venv/bin/python -m edge_derain export --target x86 --model realtime --out "$work/x86" >/dev/null
[[ -x $oldest/bin/python ]] ||
    micromamba create --yes --quiet --prefix "$oldest" --channel conda-forge python=3.8 pip
"$oldest/bin/python" -m pip install --quiet --no-compile --requirement "$work/x86/requirements.txt" \
    hypothesis pytest pytest-xdist scikit-image

# TEST_BUNDLE makes tests/conftest.py use this bundle instead of exporting one.
OMP_NUM_THREADS=1 EDGE_DERAIN_CACHE=$work/cache TEST_BUNDLE=$work/x86 \
    PYTHONPATH=$work/x86/run.pyz:$PWD/tests:$PWD/scripts \
    "$oldest/bin/pytest" --quiet --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
