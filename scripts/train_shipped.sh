#!/usr/bin/env bash
# The commands that made the shipped checkpoints: train_shipped.sh PHOTOS OUTPUT [MODEL...]
#
# PHOTOS holds the 274 CID22 and GB82 photographs. On one core without bfloat16, `realtime` takes
# an hour and the other trained models two. The -rain100l models are those of release 0.5.0,
# unchanged. A run that was stopped resumes. New runs of `realtime` will differ a little: its scenes
# had fewer pedestrians.
#
# For `video`, PHOTOS also holds 72 photographs of CLIC 2025 and GB82-SC, and $VIDEOS names a
# directory with five clips of Intel's sample-videos and a TERMS.txt. Its first stage was stopped
# at 74% of its schedule and had fewer infrared drops, so new runs will differ.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
photos=$(realpath "$1") output_directory=$2
shift 2
(($#)) || set -- video umffnet-t balanced realtime balanced-drops
release_0_5_0=e83eb8d
release_0_6_0=c407acc
quantized=ee8326f # its own copy of this script made that INT8 graph from the weights of 0.5.0
mkdir -p "$output_directory"
cd "$output_directory"

# A linked copy, to add TERMS.txt to the photographs. Its text is stored in the checkpoints.
if [[ ! -d photos ]]; then
    cp -rs "$photos" photos
    chmod u+w photos
    rm -f photos/TERMS.txt # or the next line would write through a link
    echo "Photographs from CID22 (Cloudinary, CC BY-SA 4.0) and GB82 (Gianni Rosato, CC0)," \
        "and for video GB82-SC (CC0) and CLIC 2025 (Unsplash licence), under synthetic rain." >photos/TERMS.txt
fi
options=(--clean photos --threads 1)

# Extracts the weights of model $2 from commit $1, and prints their path.
extract_weights() {
    git -C "$repository" show "$1:edge_derain/checkpoints/weights/$2.safetensors" >"$2-$1.safetensors"
    echo "$2-$1.safetensors"
}
# Trains the model's next stage, and sets $trained to its checkpoint.
train_stage() {
    local run=$model/$((++stage))
    trained=$run/model.safetensors
    if [[ ! -e $trained || -e $run/state.safetensors ]]; then
        edge-derain train "$@" "${options[@]}" --out "$run"
    fi
}
quantize_model() {
    edge-derain quantize "$trained" "$@" "${options[@]}" --out "$model.safetensors"
}

for model; do
    [[ -e $model.safetensors ]] && continue
    stage=0
    case $model in
    video)
        initial=$(extract_weights $release_0_6_0 video)
        train_stage --init "$initial" --clean "$VIDEOS" --boldness 7 --learning-rate 7e-4 --steps 10000
        train_stage --init "$trained" --clean "$VIDEOS" --boldness 9 --learning-rate 5e-4 \
            --steps 8250 --seed 1
        python "$repository/scripts/generate/average_checkpoints.py" "$initial" "$trained" 0.75 \
            averaged.safetensors
        trained=averaged.safetensors
        quantize_model --clean "$VIDEOS" --steps 400 --batch 24
        ;;
    umffnet-t)
        train_stage --init "$(extract_weights $release_0_5_0 umffnet-t)" --batch 6 --boldness 3 \
            --learning-rate 4e-4 --steps 10000
        # A lower --boldness, or a pedestrian of 3x8 pixels loses half its contrast in INT8.
        train_stage --init "$trained" --batch 8 --boldness 2.3 --learning-rate 5e-5 --steps 150 --seed 3
        quantize_model --steps 120
        ;;
    balanced)
        train_stage --init "$(extract_weights $release_0_5_0 balanced)" --batch 5 --boldness 3 \
            --learning-rate 5e-4 --steps 15000
        # These two stages trade scene preservation for removal of real rain.
        train_stage --init "$trained" --batch 5 --boldness 9 --learning-rate 2.5e-4 --steps 1800 --seed 2
        train_stage --init "$trained" --batch 8 --boldness 6.3 --learning-rate 6e-5 --steps 220 --seed 3
        quantize_model --steps 400
        ;;
    realtime)
        train_stage --init "$(extract_weights $release_0_5_0 realtime)" --batch 5 --boldness 2.1 \
            --learning-rate 1.6e-3 --steps 30000
        quantize_model --steps 600 --seed 1
        ;;
    balanced-drops)
        python "$repository/scripts/generate/refit_uncertainty.py" "$(extract_weights $quantized "$model")" photos \
            "$model.safetensors"
        ;;
    *)
        echo "There is no recipe for $model." >&2
        exit 2
        ;;
    esac
done
