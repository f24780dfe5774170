#!/usr/bin/env bash
# Installs the committed package as users do, each time in a new environment outside the checkout:
# a wheel with the oldest libraries that pyproject.toml allows, and the git URL with the newest.
# Then it exports for every target, derains an image and a video, times, checks and reports.
#
#   scripts/check_package_install.sh [oldest] [newest]
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
(($#)) || set -- oldest newest
python=$("$repository/scripts/find_python.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for libraries in "$@"; do
    mkdir "$work/$libraries"
    cd "$work/$libraries"
    "$python" -m venv venv
    (
        . venv/bin/activate
        export EDGE_DERAIN_CACHE=$PWD/cache PIP_QUIET=1
        unset PYTHONPATH
        if [[ $libraries == oldest ]]; then
            sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2.*/p' \
                "$repository/pyproject.toml" >oldest.txt
            pip wheel --no-deps "git+file://$repository"
            pip install --no-compile --constraint oldest.txt edge_derain-*.whl
        else
            pip install --no-compile "git+file://$repository"
        fi

        edge-derain quantize realtime --clean "$repository/calibration/photos" --steps 2 --out tuned.safetensors
        python "$repository/scripts/make_demo_video.py" rain.mp4
        for target in jetson x86 arm; do
            edge-derain export --target $target --model realtime --model video --out $target
            edge-derain run "$repository/docs/images/rainy.jpg" --bundle $target --out $target.png
            python $target/run.pyz run rain.mp4 --out $target.mp4
            python $target/run.pyz bench --size 320x192 --seconds 0.1
            python $target/run.pyz check
        done
        edge-derain drift jetson x86 arm --out report
        test -s report/report.html
    ) >&2
    echo "passed: the $libraries libraries"
done
