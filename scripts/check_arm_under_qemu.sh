#!/usr/bin/env bash
# Runs an ARM bundle's `check`, and derains a video, on real aarch64 wheels: with ai-edge-litert and
# the newest PyAV, and with tflite-runtime and PyAV 12.3.
# Needs Debian 12 with qemu-user-static, ffmpeg and pip. Times under emulation mean nothing.
#
#   scripts/check_arm_under_qemu.sh [BUNDLE]
#
# Without BUNDLE it exports `video`. Downloads are kept in ARM_ROOT, if that is set.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=${1:-$work/bundle} root=${ARM_ROOT:-$work/root}
(($#)) || edge-derain export --target arm --model video --out "$bundle" >&2

# apt gets a state of its own, so the host's packages and architectures stay as they are.
unpack_python() {
    mkdir -p "$work"/apt/{lists,archives}/partial "$root/proc"
    touch "$work/apt/status"
    local apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64
        -oDir::State="$work/apt" -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt"
        -oAPT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    # LiteRT crashes on the host's x86 /proc/cpuinfo. These values are a Raspberry Pi 5's.
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %d\n' "$core"
        printf 'Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm asimddp\n'
        printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\n'
        printf 'CPU part\t: 0xd0b\nCPU revision\t: 1\n\n'
    done >"$root/proc/cpuinfo"
}

check_runtime() {
    local site=$root/site-$1 platforms=(--platform manylinux2014_aarch64)
    for glibc in {17..36}; do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
    [[ -d $site ]] || pip install -q --no-compile --no-warn-conflicts --target "$site" --python-version 3.11 \
        "${platforms[@]}" --only-binary :all: "$@" opencv-python-headless pillow tqdm >&2
    local runner=(env PYTHONPATH="$site" PYTHONHOME="$root/usr" "$work/python" "$bundle/run.pyz")
    "${runner[@]}" check >&2
    "${runner[@]}" bench --size 32x32 --seconds 0.1 | tail -n 1
    "${runner[@]}" run "$work/rainy.mp4" --out "$work/$1.mp4" --always-on >&2
    local streams
    streams=$(ffprobe -v error -show_entries stream=codec_name,nb_frames -of csv=p=0 "$work/$1.mp4")
    [[ $streams == h264,5$'\n'aac,* ]] || { echo "Expected 5 H.264 frames and AAC audio, got $streams." >&2 && exit 1; }
    ffmpeg -i "$work/$1.mp4" -i "$work/rainy.mp4" -lavfi psnr -f null - 2>&1 | grep -o 'PSNR.*'
    echo "passed: $1 on aarch64"
}

[[ -f $root/proc/cpuinfo ]] || unpack_python >&2
# `bench` starts Python again, so sys.executable must be executable on the host.
printf '#!/usr/bin/env bash\nexec qemu-aarch64-static -cpu cortex-a76 -0 "$0" -L %q %q "$@"\n' \
    "$root" "$root/usr/bin/python3.11" >"$work/python"
chmod +x "$work/python"
ffmpeg -v error -f lavfi -i smptehdbars=s=96x64:r=10:d=0.5 -f lavfi -i sine=d=0.5 "$work/rainy.mp4"
check_runtime ai-edge-litert numpy av
check_runtime tflite-runtime 'numpy<2' av==12.3.0
