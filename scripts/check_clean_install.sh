#!/usr/bin/env bash
# Follows each bundle's README, and nothing else, as a new user with a bare Python from conda-forge
# and a read-only bundle. Needs edge-derain, micromamba and ffmpeg on the PATH.
#
#   scripts/check_clean_install.sh [TARGET:PYTHON ...]
#
# MODEL chooses the image model, and PIP_CONSTRAINT can pin older libraries.
set -euo pipefail

# The oldest Python, and the newest for which each target's runtime has wheels.
(($#)) || set -- x86:3.8 arm:3.8 jetson:3.8 x86:3.15 arm:3.14 jetson:3.14
work=$(mktemp -d)
trap 'chmod -R u+w "$work" && rm -rf "$work"' EXIT

# Root ignores permissions unless it drops CAP_DAC_OVERRIDE.
as_user=()
((EUID)) || as_user=(setpriv --bounding-set -dac_override --inh-caps -dac_override)

print_code_blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" README.md; }

for pair in "$@"; do
    target=${pair%:*} version=${pair#*:}
    bundle=$work/$target python=$work/python$version home=$work/home
    echo "== $target on Python $version" >&2
    if [[ ! -d $bundle ]]; then
        edge-derain export --target "$target" --model "${MODEL:-realtime}" --model video \
            --out "$bundle" >&2
        chmod -R a-w "$bundle"
    fi
    [[ -d $python ]] || micromamba create -qy -p "$python" -c conda-forge "python=$version" >&2

    mkdir "$home"
    ffmpeg -v error -f lavfi -i testsrc2=s=160x96:r=10:d=1 -f lavfi -i sine=d=1 "$home/rainy.mp4"
    ffmpeg -v error -i "$home/rainy.mp4" -frames:v 1 -s 323x181 "$home/rainy.jpg"
    (
        cd "$bundle"
        "${as_user[@]}" env -u PYTHONPATH -u EDGE_DERAIN_CACHE -u XDG_CACHE_HOME \
            HOME="$home" PATH="$python/bin:/usr/bin:/bin" PIP_QUIET=1 EXAMPLE="$(print_code_blocks python)" \
            bash -e -c "$(print_code_blocks sh)"'
            PYTHONPATH=run.pyz python3 -c "$EXAMPLE"
            test -s ~/clean.png
            test ! -w .
            python3 -c "import importlib.util, sys; sys.exit(bool(importlib.util.find_spec(\"torch\")))"'
    ) >&2
    streams=$(ffprobe -v error -show_entries stream=codec_name,nb_frames -of csv=p=0 "$home/clean.mp4")
    [[ $streams == h264,10$'\n'aac,* ]] || { echo "Expected 10 H.264 frames and AAC audio, got $streams." >&2 && exit 1; }
    rm -rf "$home"
    echo "passed: $target on Python $version"
done
