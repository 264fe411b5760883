#!/bin/sh
# install-tools.sh FOLDER PYTHON fetches what `make test-arm` needs, and skips what is there already: an emulator,
# a cross compiler, and in FOLDER Debian's Python for Arm with our dependencies.
set -eu
folder=$(realpath -m "$1")
python=$2
mkdir -p "$folder"
if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null || ! command -v mmdebstrap >/dev/null; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "make test-arm needs root on Debian, or qemu-user, gcc-aarch64-linux-gnu and mmdebstrap installed" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross mmdebstrap
fi
if [ ! -d "$folder/root" ]; then
    rm -rf "$folder/unfinished"
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libpython3-dev,libstdc++6 \
        bookworm "$folder/unfinished"
    # An absolute link would lead out of the folder.
    find "$folder/unfinished" -type l -lname '/*' -exec sh -c 'ln -sfnr "$0$(readlink "$1")" "$1"' "$folder/unfinished" {} \;
    mv "$folder/unfinished" "$folder/root"
fi
if ! cmp -s pyproject.toml "$folder/packages/pyproject.toml"; then
    rm -rf "$folder/packages"
    "$python" -c 'import importlib.metadata as m; print(*(r for r in m.requires("slotserve") if ";" not in r), sep="\n")' |
        "$python" -m pip install --quiet --target "$folder/packages" --only-binary=:all: --python-version 3.11 \
            --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 --platform manylinux_2_31_aarch64 \
            --requirement /dev/stdin gguf hypothesis pytest pytest-asyncio pytest-xdist 'setuptools>=77'
    cp pyproject.toml "$folder/packages"
fi
