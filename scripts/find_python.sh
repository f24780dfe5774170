#!/usr/bin/env bash
# Prints the path of a Python of the version in .python-version: PYTHON if that is set, or else one
# on the PATH, or else one that uv finds or downloads.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(<.python-version) # ONNX Runtime and LiteRT have no wheels for a later one yet

# Runs the Python command in the arguments, and fails if its version differs from $version.
print_executable() {
    "$@" -c "import sys; print(sys.executable) if sys.version_info[:2] == (${version/./,}) else sys.exit(1)"
}
exit_with_error() {
    echo "$1 Install Python $version, and put it on the PATH or set PYTHON to its path." >&2
    exit 2
}

if [[ ${PYTHON:-} ]]; then
    print_executable "$PYTHON" || exit_with_error "PYTHON=$PYTHON is not Python $version."
    exit
fi
for python in python3 "python$version"; do
    print_executable "$python" 2>/dev/null && exit
done

echo "Python $version is not on the PATH. Getting it with uv." >&2
if ! command -v uv >/dev/null; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    # Outside the repository, because pyenv's python3 would also read .python-version.
    (cd "$work" && python3 -m venv uv && uv/bin/python -m pip install --quiet uv) >&2 ||
        exit_with_error "uv could not be installed."
    PATH=$PATH:$work/uv/bin
fi
print_executable uv run --no-project --python "$version" python ||
    exit_with_error "uv could not get Python $version."
