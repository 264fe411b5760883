#!/bin/sh
# run.sh FOLDER [PYTEST ARGUMENTS] builds the package for Arm in FOLDER, and tests its kernels on emulated processors.
set -eu
folder=$(realpath "$1")
shift
export PYTHONPATH="$folder/lib:$folder/packages" OPENBLAS_NUM_THREADS=1

python_on() {
    processor=$1
    shift
    qemu-aarch64 -cpu "$processor" -L "$folder/root" "$folder/root/usr/bin/python3" "$@"
}

expect_levels() {
    levels=$(python_on "$1" -c 'from slotserve.backends.cpu.library import built_levels; print(*built_levels())')
    echo "$1: $levels"
    [ "$levels" = "$2" ]
}

# That Python names the cross compiler as its own, which then runs natively.
mkdir -p "$folder/lib"
CPPFLAGS="-idirafter $folder/root/usr/include" python_on neoverse-n1 setup.py --quiet \
    egg_info --egg-base "$folder/lib" build --build-lib "$folder/lib" --build-temp "$folder/objects"

expect_levels cortex-a72 portable
expect_levels neoverse-n1 "dotprod portable"
python_on neoverse-n1 -m pytest -p no:cacheprovider \
    tests/backends/cpu/test_codes.py tests/backends/cpu/test_packing.py tests/backends/cpu/test_panels.py \
    tests/release/test_seeds.py "$@"
