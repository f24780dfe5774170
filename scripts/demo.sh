#!/usr/bin/env bash
# Sets up, exports a bundle into demo/, derains an image and a generated video with it, measures its
# latency and checks it.
#
#   scripts/demo.sh [TARGET [IMAGE|VIDEO ...]]
set -euo pipefail
repository=$(dirname "$0")/..
target=${1:-jetson}
inputs=("${@:2}")
((${#inputs[@]})) || inputs=("$repository/docs/images/rainy.jpg" demo/rain.mp4)

"$repository/scripts/setup.sh"
PATH=$(cd "$repository/.venv/bin" && pwd):$PATH
run_command() {
    printf '\n$ %s\n' "$*"
    "$@"
}

mkdir -p demo
[[ -e demo/rain.mp4 ]] || python "$repository/scripts/make_demo_video.py" demo/rain.mp4
run_command edge-derain export --target "$target" --out "demo/$target"
run_command python "demo/$target/run.pyz" run "${inputs[@]}" --out demo/clean/ --uncertainty --overwrite
run_command python "demo/$target/run.pyz" bench --size 320x192 --seconds 1
run_command python "demo/$target/run.pyz" check
printf '\nThe derained files are in demo/clean/, and the drift report is demo/%s/report.html\n' "$target"
